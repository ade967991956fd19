"""EXL2 and GPTQ models, through ExLlamaV2. It runs one sequence at a time, each with a cache of its own."""

from pathlib import Path
from typing import Any

import torch
import transformers

from modules.errors import LoadError
from modules.loaders.batch import BLOCK_SIZE, Batch
from modules.loaders.contract import CacheSize, SlotLoader
from modules.loaders.extras import import_extra
from modules.loaders.hf.base import TorchLoader, inference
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


class ExllamaLoader(TorchLoader, SlotLoader):
    mixed_prefill_chunk, prefill_chunk = 512, 1024

    def __init__(self, api: Any, folder: Path, options: LoadOptions) -> None:
        self._api = api
        described = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
        self.info = describe(folder, described, options, "its own quantisation on CUDA, ExLlamaV2")
        config = api.ExLlamaV2Config(str(folder))
        config.max_seq_len = self._whole_blocks(self.info.context_size)
        self.token_bytes = KvShape(config.num_hidden_layers, config.num_key_value_heads, config.head_dim).token_bytes(2)
        self.default_cache_bytes = 0
        self._config = config
        self._model: Any = None
        self._caches: dict[int, Any] = {}

    def allocate(self, size: CacheSize) -> None:
        """The weights load only now, because the cache's size decides how they are spread over the GPUs."""
        self._caches.clear()
        self._model = model = self._api.ExLlamaV2(self._config)
        try:
            # This cache only holds the room on each GPU meanwhile.
            model.load_autosplit(self._api.ExLlamaV2Cache(model, max_seq_len=size.blocks * BLOCK_SIZE, lazy=True))
        except RuntimeError as error:
            raise LoadError(
                f"{self.info.name} could not be loaded ({error}). If memory is short, lower --ctx-size."
            ) from None

    def _logits(self, batch: Batch) -> torch.Tensor:
        rows = []
        for feed in batch.feeds:
            cache, end = self._caches.get(feed.slot), feed.end
            if cache is None or cache.max_seq_len < end:
                cache = self._caches[feed.slot] = self._new_cache(cache, feed.start, end)
            tokens = torch.tensor([feed.tokens], dtype=torch.long)
            logits = self._model.forward(tokens, cache, preprocess_only=feed.rows == 0, last_id_only=feed.rows == 1)
            if feed.rows:
                rows.append(logits[0, -feed.rows :])
        return torch.cat(rows) if rows else torch.empty(0, len(self.info.vocabulary))

    def truncate(self, slot: int, length: int, state: object = None) -> int:
        if slot in self._caches:
            self._caches[slot].current_seq_len = length
        return length

    def copy(self, source: int, target: int) -> None:
        length = self._caches[source].current_seq_len
        with inference():
            self._caches[target] = self._new_cache(self._caches[source], length, length)

    def release(self, slot: int) -> None:
        self._caches.pop(slot, None)

    def _new_cache(self, original: Any, kept: int, capacity: int) -> Any:
        cache = self._api.ExLlamaV2Cache(self._model, max_seq_len=self._whole_blocks(capacity))
        cache.current_seq_len = kept
        if original is not None and kept:
            original.copy_states(cache, 0, kept, 0, kept, 0, 1, 0, 1)
        return cache

    @staticmethod
    def _whole_blocks(positions: int) -> int:
        return -(-positions // _GROWTH) * _GROWTH
