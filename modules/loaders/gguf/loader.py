"""Feeds llama.cpp batches of several sequences, and leaves the sampling to Tiller."""

import ctypes
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modules.errors import LoadError
from modules.loaders.batch import BLOCK_SIZE, Batch, Feed
from modules.loaders.contract import CacheSize, Logits, ModelInfo, SlotLoader
from modules.loaders.extras import import_extra
from modules.loaders.gguf.file import GgufFile
from modules.loaders.gguf.header import read_metadata
from modules.loaders.gguf.offload import (
    BATCH,
    DEFAULT_CACHE_TOKENS,
    GPU,
    INTEGRATED_GPU,
    Offload,
    fit_layers,
    free_bytes_of,
)
from modules.loaders.gguf.vision import MtmdVision
from modules.loaders.layout import weight_file_bytes
from modules.loaders.memory import check_memory
from modules.loaders.options import LoadOptions
from modules.loaders.spec import KvShape, gguf_trained_length
from modules.loaders.vision import ImageSpan, rope_position

logger = logging.getLogger(__name__)


def _place(path: Path, options: LoadOptions) -> tuple[Offload, int | None]:
    """Also the one GPU to use, if it is not all of them."""
    wants_gpu = options.device != "cpu" and options.gpu_layers != 0
    free = (free_bytes_of(GPU) or free_bytes_of(INTEGRATED_GPU)) if wants_gpu else []
    if not free:
        if wants_gpu and (options.gpu_layers > 0 or options.device != "auto"):
            logger.warning("This llama-cpp-python finds no GPU, or was built without one; the model runs on the CPU")
        return Offload(0, 0), None
    if (index := options.device_index) is not None and index >= len(free):
        raise LoadError(f"--device {options.device}: llama.cpp finds {len(free)} GPUs.")
    fitting = fit_layers(path, options, free if index is None else [free[index]])
    return fitting if options.gpu_layers < 0 else Offload(min(options.gpu_layers, fitting.of), fitting.of), index


def _check(status: int) -> None:
    if status != 0:
        raise MemoryError if status in (1, -2) else RuntimeError(f"llama.cpp failed with status {status}")


class GgufLoader(SlotLoader):
    shares_prefixes = True

    def __init__(self, path: Path, options: LoadOptions) -> None:
        import_extra("gguf", "_logger").set_verbose(False)
        offload, only_gpu = _place(path, options)
        self.is_on_gpu = offload.layers > 0
        if self.is_on_gpu:
            self.mixed_prefill_chunk = self.prefill_chunk = BATCH
        on_cpu = weight_file_bytes(path) * (1 - offload.layers / max(offload.of, 1))
        form = "beside its layers on the GPU" if offload.layers else "as it is"
        check_memory(options.model, on_cpu, form, "a smaller quantisation or a smaller model")
        self.file = file = GgufFile(path, offload.layers, only_gpu)
        self._api = api = file.api
        if api.llama_model_has_encoder(file.model):
            raise LoadError(f"{path.name} is an encoder-decoder model; load its safetensors version instead.")
        metadata = read_metadata(path)
        context_size = options.context_size(gguf_trained_length(metadata))
        place = f"with {offload.layers} of {offload.of} layers on the GPU" if offload.layers else "on the CPU"
        method = f"GGUF {place}, llama.cpp"
        self.info = ModelInfo(options.model or path.name, method, file.vocabulary(), context_size)
        self.can_rollback = not (api.llama_model_is_recurrent(file.model) or api.llama_model_is_hybrid(file.model))
        self.max_slots = min(2 * options.parallel + 2, api.llama_max_parallel_sequences() - 1)
        self._cache_type = api.GGML_TYPE_Q8_0 if options.cache_type == "q8_0" else api.GGML_TYPE_F16
        self.token_bytes = KvShape.from_gguf(metadata).token_bytes(options.cache_element_bytes())
        self._window = api.llama_model_n_swa(file.model) if self.can_rollback else 0
        self._keeps_only_windows = False
        self._fresh_copy: int | None = None
        self._images: dict[int, Sequence[ImageSpan]] = {}  # by slot; with M-RoPE they decide its positions
        self._threads = options.thread_count
        self._context: Any = None
        self._batch = api.llama_batch_init(BATCH, 0, 1)
        self._slots = np.zeros(BATCH, np.int32)
        for index in range(BATCH):  # so that all tokens' slots can be set at once
            self._batch.n_seq_id[index] = 1
            self._batch.seq_id[index] = self._slots[index:].ctypes.data_as(ctypes.POINTER(api.llama_seq_id))
        self._tokens, self._positions, self._wants_logits = (
            np.ctypeslib.as_array(field, (BATCH,)) for field in (self._batch.token, self._batch.pos, self._batch.logits)
        )
        if self._window or not self.can_rollback:
            self._measure_cache()
        self.default_cache_bytes = DEFAULT_CACHE_TOKENS * self.token_bytes + self.max_slots * self.state_bytes

    def _measure_cache(self) -> None:
        """The metadata does not say which layers have a window, nor how large a recurrent state is."""
        api, sizes = self._api, []
        self.allocate(CacheSize(blocks=1, slots=1))
        for position in range(2):
            self.forward(Batch([Feed([0], position, 0)]))
            sizes.append((api.llama_state_seq_get_size(self._context, 0), len(self.save_state(0))))
        in_all_layers, in_windows = (after - before for before, after in zip(*sizes, strict=True))
        if not self.can_rollback:
            self.state_bytes = sizes[0][1]
        elif in_windows < in_all_layers:
            self.token_bytes, self.state_bytes = in_all_layers - in_windows, in_windows * self._window

    def allocate(self, size: CacheSize) -> None:
        api, tokens = self._api, size.blocks * BLOCK_SIZE
        if self._context:
            api.llama_free(self._context)
        parameters = api.llama_context_default_params()
        parameters.n_ctx = tokens + BATCH
        parameters.n_batch = parameters.n_ubatch = BATCH
        self._spare_slot = size.slots  # for keys and values that are on their way
        parameters.n_seq_max = size.slots + self.can_rollback
        parameters.n_threads = parameters.n_threads_batch = self._threads
        parameters.type_k = parameters.type_v = self._cache_type
        parameters.kv_unified = True  # so that sequences share a prefix
        # Whole layers can go back any distance, so they stay whole unless windows take less.
        self._keeps_only_windows = 0 < self._window * size.slots < tokens
        parameters.swa_full = not self._keeps_only_windows
        self._context = api.llama_init_from_model(self.file.model, parameters)
        if not self._context:
            other = " Or this model cannot have --cache-type q8_0." * (self._cache_type != api.GGML_TYPE_F16)
            raise LoadError(
                f"A cache of {tokens} tokens does not fit in memory; lower --ctx-size or --cache-size.{other}"
            )
        self._memory = api.llama_get_memory(self._context)
        # A shift passes over the whole cache, which would round 8-bit keys again that other requests take for exact.
        is_plain = self.can_rollback and not self._keeps_only_windows and self._cache_type == api.GGML_TYPE_F16
        self.can_shift = is_plain and api.llama_memory_can_shift(self._memory)

    def forward(self, batch: Batch) -> Logits:
        self._give_copy_its_own_window()
        self._images |= {feed.slot: feed.images for feed in batch.feeds}
        if not any(feed.images for feed in batch.feeds):
            return self._forward_text(batch)
        return self._forward_text(Batch([self._feed_images(feed) for feed in batch.feeds]))

    def _feed_images(self, feed: Feed) -> Feed:
        """Returns the text after them, at its position for RoPE. No logits are wanted before a prompt's last image."""
        start = feed.start

        def text_until(end: int) -> Feed:
            tokens = feed.tokens[start - feed.start : end - feed.start]
            return Feed(tokens, rope_position(feed.images, start), feed.rows * (end == feed.end), slot=feed.slot)

        for span, features in feed.features:
            assert isinstance(self.vision, MtmdVision)
            self._forward_text(Batch([text_until(span.start)]))
            _check(self.vision.decode(self._context, span, features, rope_position(feed.images, span.start), feed.slot))
            start = span.end
        return text_until(feed.end)

    def _forward_text(self, batch: Batch) -> Logits:
        slots = np.array([feed.slot for feed in batch.feeds])[batch.feed_indices]
        wants_logits = np.zeros(len(slots), np.int8)
        wants_logits[batch.logit_rows] = 1
        columns = (batch.tokens, batch.positions, slots, wants_logits)
        if len(slots) <= BATCH:
            return self._decode(*columns)
        parts = (slice(at, at + BATCH) for at in range(0, len(slots), BATCH))
        return np.concatenate([self._decode(*(column[part] for column in columns)).copy() for part in parts])

    def _decode(self, *columns: NDArray[Any]) -> Logits:
        self._batch.n_tokens = count = len(columns[0])
        for field, column in zip(
            (self._tokens, self._positions, self._slots, self._wants_logits), columns, strict=True
        ):
            field[:count] = column
        _check(self._api.llama_decode(self._context, self._batch) if count else 0)
        shape = (int(np.count_nonzero(columns[-1])), len(self.info.vocabulary))
        if shape[0] == 0:
            return np.empty(shape, np.float32)
        return np.ctypeslib.as_array(self._api.llama_get_logits(self._context), shape)

    def truncate(self, slot: int, length: int, state: Any = None) -> int:
        api, partial = self._api, self._api.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        is_restored = state is None or api.llama_state_seq_set_data_ext(self._context, state, len(state), slot, partial)
        end = rope_position(self._images.get(slot, ()), length)
        if is_restored and api.llama_memory_seq_rm(self._memory, slot, end, -1) and self._has_window(slot, end):
            return length
        self.release(slot)
        return 0

    def save_state(self, slot: int) -> ctypes.Array[ctypes.c_uint8]:
        return self._state(slot, self._api.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY)

    def _state(self, slot: int, flags: int) -> ctypes.Array[ctypes.c_uint8]:
        state = (ctypes.c_uint8 * self._api.llama_state_seq_get_size_ext(self._context, slot, flags))()
        self._api.llama_state_seq_get_data_ext(self._context, state, len(state), slot, flags)
        return state

    def copy(self, source: int, target: int) -> None:
        self._give_copy_its_own_window()
        self._api.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        self._images[target] = self._images.get(source, ())
        self._fresh_copy = target if self._keeps_only_windows else None

    def save_kv(self, source: Feed) -> tuple[int, ctypes.Array[ctypes.c_uint8]]:
        """Slots share cells, and a cell has one position; so what moves must be a real copy."""
        self._api.llama_memory_seq_cp(self._memory, source.slot, self._spare_slot, source.start, source.end)
        try:
            return source.start, self._state(self._spare_slot, 0)
        finally:
            self.release(self._spare_slot)

    def restore_kv(self, saved: tuple[int, ctypes.Array[ctypes.c_uint8]], target: Feed) -> None:
        """llama.cpp rotates the keys at the start of its next pass, which follows within this step."""
        api, spare = self._api, self._spare_slot
        if not api.llama_state_seq_set_data(self._context, saved[1], len(saved[1]), spare):
            raise MemoryError
        api.llama_memory_seq_add(self._memory, spare, -1, -1, target.start - saved[0])
        api.llama_memory_seq_cp(self._memory, spare, target.slot, -1, -1)
        self.release(spare)

    def release(self, slot: int) -> None:
        self._api.llama_memory_seq_rm(self._memory, slot, -1, -1)
        self._images.pop(slot, None)

    def _has_window(self, slot: int, length: int) -> bool:
        """What has left the window may have been overwritten."""
        if not self._keeps_only_windows:
            return True
        return 0 <= self._api.llama_memory_seq_pos_min(self._memory, slot) <= max(length - self._window + 1, 0)

    def _give_copy_its_own_window(self) -> None:
        """llama.cpp never overwrites a cell that two slots share, so the small cache of the windows would fill up."""
        slot, self._fresh_copy = self._fresh_copy, None
        length = 0 if slot is None else self._api.llama_memory_seq_pos_max(self._memory, slot) + 1
        if slot is not None and length and self.truncate(slot, length, self.save_state(slot)) != length:
            raise MemoryError
