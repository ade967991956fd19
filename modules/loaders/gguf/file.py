"""A GGUF file's model and tokenizer. The web process opens the tokenizer alone."""

import ctypes
import logging
import os
import threading
from pathlib import Path
from typing import Any

from modules.errors import LoadError
from modules.loaders.extras import import_extra
from modules.text.vocabulary import Vocabulary


class GgufFile:
    def __init__(
        self, path: Path, gpu_layers: int = 0, only_gpu: int | None = None, vocabulary_only: bool = False
    ) -> None:
        self.api: Any = import_extra("gguf")
        self._path = path
        import_extra("gguf", "_logger").set_verbose(False)
        self.api.llama_backend_init()
        parameters = self.api.llama_model_default_params()
        parameters.n_gpu_layers, parameters.vocab_only = gpu_layers, vocabulary_only
        if only_gpu is not None:
            parameters.split_mode, parameters.main_gpu = self.api.LLAMA_SPLIT_MODE_NONE, only_gpu
        self.model = self.api.llama_model_load_from_file(os.fsencode(path), parameters)
        if not self.model:
            raise LoadError(
                f"{path} could not be loaded: it is truncated or damaged, is too big for memory, "
                "or needs a newer llama-cpp-python."
            )
        # What it says from here on misleads: it takes the shared cache for one context that is too long.
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL + 1)
        self._vocab = self.api.llama_model_get_vocab(self.model)

    def encode(self, text: str) -> list[int]:
        data = text.encode()
        tokens = (self.api.llama_token * (3 * len(data) + 8))()  # a space can become three byte tokens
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
            self._file = self._file or GgufFile(self._path, vocabulary_only=True)
        return self._file.encode(text)
