"""An mmproj file's image encoder, run by llama.cpp's mtmd."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from modules.chat.image_files import pixels
from modules.chat.images import Image, Size
from modules.errors import BadRequest, LoadError
from modules.loaders.extras import import_extra
from modules.loaders.llama_cpp.file import GgufFile
from modules.loaders.llama_cpp.footprint import BATCH
from modules.loaders.vision import MOST_TILE_TOKENS, Features, ImageLayout, ImageSpan, Tile, Vision
from modules.models.gguf.header import read_tensors
from modules.text.vocabulary import Vocabulary


class MtmdVision(Vision):
    def __init__(
        self, projector: Path, model: GgufFile | Path, vocabulary: Vocabulary, threads: int, on_gpu: bool
    ) -> None:
        """`model` is a path when another loader runs it."""
        self._projector, self._model, self._vocabulary = projector, model, vocabulary
        self._threads, self._on_gpu = threads, on_gpu

    def layout(self, size: Size) -> ImageLayout:
        api, texts, tiles = self._api, [b""], []
        with self._chunks(size) as chunks:
            for chunk in chunks:
                if self._is_image(chunk):
                    tiles.append(self._tile(chunk))
                    texts.append(b"")
                else:
                    tokens = api.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count := ctypes.c_size_t()))
                    texts[-1] += b"".join(self._vocabulary.token_bytes[token] for token in tokens[: count.value])
        return ImageLayout(tuple(text.decode() for text in texts), tuple(tiles))

    def encode(self, image: Image, index: int) -> Features:
        api = self._api
        with self._chunks(image.size, pixels(image).tobytes()) as chunks:
            chunk = list(filter(self._is_image, chunks))[index]
            if api.mtmd_encode_chunk(self._context, chunk):
                raise RuntimeError("llama.cpp could not encode the image")
            shape = api.mtmd_input_chunk_get_n_tokens(chunk), self._file.api.llama_model_n_embd_inp(self._file.model)
            return np.ctypeslib.as_array(api.mtmd_get_output_embd(self._context), shape).copy()

    def decode(self, context: Any, span: ImageSpan, features: Features, position: int, slot: int) -> int:
        """Feeds a tile to llama.cpp's own model, and returns its status. It may run beside `encode`."""
        values, end = features.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), ctypes.byref(ctypes.c_int32())
        helper = self._api.mtmd_helper_decode_image_chunk
        with self._chunks(span.image.size) as chunks:
            chunk = list(filter(self._is_image, chunks))[span.index]
            return helper(self._context, context, chunk, values, position, slot, BATCH, end, helper.argtypes[8](), None)

    def _tile(self, chunk: Any) -> Tile:
        api, columns = self._api, 0
        length, advance = api.mtmd_input_chunk_get_n_tokens(chunk), api.mtmd_input_chunk_get_n_pos(chunk)
        if api.mtmd_decode_use_mrope(self._context):
            tokens = api.mtmd_input_chunk_get_tokens_image(chunk)
            columns = api.mtmd_image_tokens_get_decoder_pos(tokens, 0, length - 1).x + 1
        return Tile(length, advance, columns, api.mtmd_decode_use_non_causal(self._context, chunk), is_whole=True)

    def _is_image(self, chunk: Any) -> bool:
        return self._api.mtmd_input_chunk_get_type(chunk) == self._api.MTMD_INPUT_CHUNK_TYPE_IMAGE

    @contextmanager
    def _chunks(self, size: Size, rgb: bytes | None = None) -> Iterator[list[Any]]:
        """Yields mtmd's chunks for an image. Without `rgb` the chunks have their sizes, but cannot be encoded."""
        api, context = self._api, self._context
        bitmap = api.mtmd_bitmap_init(*size, ctypes.cast(ctypes.c_char_p(rgb), ctypes.POINTER(ctypes.c_uint8)))
        chunks, marker = api.mtmd_input_chunks_init(), api.mtmd_default_marker()
        text, bitmaps = api.mtmd_input_text(marker, len(marker), False, True), (ctypes.c_void_p * 1)(bitmap)
        try:
            if api.mtmd_tokenize(context, chunks, ctypes.byref(text), bitmaps, 1):
                raise BadRequest("messages", f"the model takes no image of {size[0]} by {size[1]}")
            yield [api.mtmd_input_chunks_get(chunks, index) for index in range(api.mtmd_input_chunks_size(chunks))]
        finally:
            api.mtmd_input_chunks_free(chunks)
            api.mtmd_bitmap_free(bitmap)

    @cached_property
    def _api(self) -> Any:
        return import_extra("gguf", "mtmd_cpp")

    @cached_property
    def _file(self) -> GgufFile:
        """The encoder needs the model's width and its kind of RoPE, but none of its weights."""
        return GgufFile(self._model, reads="metadata") if isinstance(self._model, Path) else self._model

    @cached_property
    def _context(self) -> Any:
        api = self._api
        read_tensors(self._projector)  # This raises an error if the file is truncated.
        api.mtmd_helper_log_set(import_extra("gguf", "_logger").llama_log_callback, None)
        parameters = api.mtmd_context_params_default()
        parameters.use_gpu, parameters.n_threads, parameters.warmup = self._on_gpu, self._threads, False
        parameters.print_timings, parameters.image_max_tokens = False, MOST_TILE_TOKENS
        context = api.mtmd_init_from_file(os.fsencode(self._projector), self._file.model, parameters)
        if not (context and api.mtmd_support_vision(context)):
            raise LoadError(f"{self._projector} is damaged, is for another model, or needs a newer llama-cpp-python.")
        return context
