"""A GGUF file's model and tokenizer. The web process opens the tokenizer alone."""

import ctypes
import os
import threading
from collections import Counter
from pathlib import Path
from typing import Any, Literal

from modules.errors import LoadError, OutOfGpuMemory
from modules.loaders.extras import import_extra
from modules.loaders.llama_cpp.footprint import EXPERT_TENSORS
from modules.loaders.llama_cpp.gpus import device_handle, ggml_function
from modules.loaders.llama_cpp.log import captured_log
from modules.loaders.llama_cpp.placement import GpuPlacement
from modules.text.vocabulary import Vocabulary


class _BufferOverride(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


class GgufFile:
    def __init__(
        self,
        path: Path,
        placement: GpuPlacement | None = None,
        overrides: dict[str, int] | None = None,
        reads: Literal["vocabulary", "metadata", "weights"] = "weights",
        is_paged: bool = False,
    ) -> None:
        """Without a placement the model is on the CPU. `overrides` replace integers in the file's metadata.

        Each value of `reads` includes those before it.
        """
        self.api: Any = import_extra("gguf")
        self._path = path
        parameters = self.api.llama_model_default_params()
        parameters.vocab_only = reads == "vocabulary"
        if is_paged:  # llama.cpp would repack many types into memory that the system cannot drop.
            parameters.use_extra_bufts = False
        if reads == "metadata":
            parameters.no_alloc, parameters.load_mode = True, self.api.LLAMA_LOAD_MODE_NONE
        # llama.cpp keeps pointers into these arrays.
        self._arrays = [*self._place(parameters, placement), self._override(parameters, overrides or {})]
        with captured_log() as log:
            self.api.llama_backend_init()
            self.model = self.api.llama_model_load_from_file(os.fsencode(path), parameters)
        if not self.model:
            if log.is_out_of_memory:
                raise (OutOfGpuMemory if placement else LoadError)(f"{path} does not fit in memory.")
            raise LoadError(f"{path} is damaged, or needs a newer llama-cpp-python: {log.reason}")
        self.buffer_bytes: Counter[str] = log.buffer_bytes
        self._vocab = self.api.llama_model_get_vocab(self.model)

    @staticmethod
    def _place(parameters: Any, placement: GpuPlacement | None) -> list[Any]:
        """With no devices in its list, llama.cpp leaves the GPUs alone."""
        used = (
            [(gpu, count) for gpu, count in zip(placement.gpus, placement.layers_by_gpu, strict=True) if count]
            if placement
            else []
        )
        devices = (ctypes.c_void_p * (len(used) + 1))(*(device_handle(gpu) for gpu, _ in used))
        split = (ctypes.c_float * import_extra("gguf").llama_max_devices())(*(count for _, count in used))
        on_cpu = (_BufferOverride * 2)()
        if placement and placement.cpu_expert_layers:
            layers = "|".join(map(str, range(placement.cpu_expert_layers)))
            cpu = ggml_function("ggml_backend_cpu_buffer_type", ctypes.c_void_p)()
            on_cpu[0] = _BufferOverride(rf"^blk\.({layers})\.{EXPERT_TENSORS}".encode(), cpu)
            parameters.tensor_buft_overrides = ctypes.addressof(on_cpu)
        parameters.devices, parameters.tensor_split = ctypes.addressof(devices), split
        parameters.n_gpu_layers = placement.gpu_layers if placement else 0
        return [devices, split, on_cpu]

    def _override(self, parameters: Any, overrides: dict[str, int]) -> Any:
        parameters.kv_overrides = entries = (self.api.llama_model_kv_override * (len(overrides) + 1))()
        for entry, (key, value) in zip(entries, overrides.items(), strict=False):
            entry.tag, entry.key, entry.value.val_i64 = self.api.LLAMA_KV_OVERRIDE_TYPE_INT, key.encode(), value
        return entries

    def encode(self, text: str) -> list[int]:
        data = text.encode()
        tokens = (self.api.llama_token * (3 * len(data) + 8))()  # A space can become three byte tokens.
        count = self.api.llama_tokenize(self._vocab, data, len(data), tokens, len(tokens), False, True)
        return list(tokens[:count])

    def vocabulary(self) -> Vocabulary:
        api, vocab = self.api, self._vocab
        tokens = range(api.llama_vocab_n_tokens(vocab))
        buffer = ctypes.create_string_buffer(4096)
        token_bytes = [
            ctypes.string_at(buffer, max(api.llama_token_to_piece(vocab, t, buffer, len(buffer), 0, True), 0))
            for t in tokens
        ]
        hidden = api.LLAMA_TOKEN_ATTR_CONTROL | api.LLAMA_TOKEN_ATTR_UNKNOWN | api.LLAMA_TOKEN_ATTR_UNUSED
        bos, eos = api.llama_vocab_bos(vocab), api.llama_vocab_eos(vocab)
        count = ctypes.c_int32()
        suppressed = api.llama_vocab_get_suppress_tokens(vocab, ctypes.byref(count))
        return Vocabulary(
            token_bytes=token_bytes,
            special=frozenset(t for t in tokens if api.llama_vocab_get_attr(vocab, t) & hidden or not token_bytes[t]),
            end_tokens=frozenset(t for t in tokens if api.llama_vocab_is_eog(vocab, t)),
            tokenizer=GgufTokenizer(self._path, self),
            opening=(bos,) if api.llama_vocab_get_add_bos(vocab) and bos in tokens else (),
            pads_first_word=token_bytes[self.encode("a")[0]].startswith(b" "),
            chat_template=self._template(None),
            bos_text=token_bytes[bos].decode(errors="replace") if bos in tokens else "",
            eos_text=token_bytes[eos].decode(errors="replace") if eos in tokens else "",
            tool_template=self._template(b"tool_use"),
            suppressed=frozenset(suppressed[place] for place in range(count.value)),
        )

    def _template(self, name: bytes | None) -> str | None:
        template = self.api.llama_model_chat_template(self.model, name)
        return template.decode(errors="replace") if template else None

    def free(self) -> None:
        self.api.llama_model_free(self.model)


class GgufTokenizer:
    def __init__(self, path: Path, file: GgufFile | None = None) -> None:
        self._path, self._file, self._owns_file = path, file, file is None
        self._opening = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return GgufTokenizer, (self._path,)

    def __del__(self) -> None:
        if self._owns_file and self._file is not None:
            self._file.free()

    def encode(self, text: str) -> list[int]:
        with self._opening:
            self._file = self._file or GgufFile(self._path, reads="vocabulary")
        return self._file.encode(text)
