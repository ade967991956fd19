"""EXL2 and GPTQ models, through ExLlamaV2. It runs one sequence at a time, each with a cache of its own."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from modules.errors import LoadError
from modules.loaders.contract import Feed
from modules.loaders.extras import import_extra
from modules.loaders.hf.base import TorchLoader
from modules.loaders.hf.description import describe
from modules.loaders.options import LoadOptions
from modules.loaders.spec import KvShape
from modules.loaders.tensors import SafetensorsSource

_GROWTH = 512  # positions


def open_exllama(folder: Path, options: LoadOptions) -> "ExllamaLoader":
    if options.device == "cpu" or not torch.cuda.is_available():
        raise LoadError(
            f"{options.model} is an EXL2 or GPTQ model, which needs a CUDA device. On a CPU, use a GGUF file."
        )
    if options.lora:
        raise LoadError("--lora cannot be applied to an EXL2 or GPTQ model.")
    SafetensorsSource(folder)  # names a damaged file
    api = import_extra("exl2")
    torch.set_num_threads(options.thread_count)  # the import sets it to 1
    return ExllamaLoader(api, folder, options)


class ExllamaLoader(TorchLoader):
    mixed_prefill_chunk, prefill_chunk = 512, 1024

    def __init__(self, api: Any, folder: Path, options: LoadOptions) -> None:
        self._api = api
        described = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
        self.info = describe(folder, described, options, "its own quantisation on CUDA, ExLlamaV2")
        config = api.ExLlamaV2Config(str(folder))
        config.max_seq_len = self._whole_blocks(self.info.context_size)
        token_bytes = KvShape(config.num_hidden_layers, config.num_key_value_heads, config.head_dim).token_bytes(2)
        self.cache_tokens = options.cache_tokens(self.info.context_size, token_bytes, free_gpu_bytes=0)
        self._model = api.ExLlamaV2(config)
        try:
            # This cache only holds room on each GPU while the layers are being spread over them.
            self._model.load_autosplit(api.ExLlamaV2Cache(self._model, max_seq_len=self.cache_tokens, lazy=True))
        except RuntimeError as error:
            raise LoadError(
                f"{options.model} could not be loaded ({error}). If memory is short, lower --ctx-size."
            ) from None
        self._caches: dict[int, Any] = {}

    def _logits(self, feeds: Sequence[Feed]) -> torch.Tensor:
        rows = []
        for feed in feeds:
            cache, end = self._caches.get(feed.sequence), feed.start + len(feed.tokens)
            if cache is None or cache.max_seq_len < end:
                cache = self._caches[feed.sequence] = self._new_cache(cache, feed.start, end)
            cache.current_seq_len = feed.start
            tokens = torch.tensor([feed.tokens], dtype=torch.long)
            logits = self._model.forward(tokens, cache, preprocess_only=feed.rows == 0, last_id_only=feed.rows == 1)
            if feed.rows:
                rows.append(logits[0, -feed.rows :])
        return torch.cat(rows) if rows else torch.empty(0, len(self.info.vocabulary))

    def truncate(self, sequence: int, length: int) -> int:
        return length

    def _copy(self, source: int, target: int, length: int) -> int:
        self._caches[target] = self._new_cache(self._caches[source], length, length)
        return length

    def release(self, sequence: int) -> None:
        self._caches.pop(sequence, None)

    def _new_cache(self, original: Any, kept: int, capacity: int) -> Any:
        cache = self._api.ExLlamaV2Cache(self._model, max_seq_len=self._whole_blocks(capacity))
        if original is not None and kept:
            original.copy_states(cache, 0, kept, 0, kept, 0, 1, 0, 1)
        return cache

    @staticmethod
    def _whole_blocks(positions: int) -> int:
        return -(-positions // _GROWTH) * _GROWTH
