"""EXL2 and GPTQ models, through ExLlamaV2. It runs one sequence at a time, each with a cache of its own."""

import dataclasses
import logging
import os
import sysconfig
from pathlib import Path
from typing import Any

import numpy as np
import torch

from modules.errors import LoadError
from modules.loaders.batch import BLOCK_SIZE, Batch, Feed
from modules.loaders.contract import CacheSize, Logits, ModelInfo, SlotLoader
from modules.loaders.extras import import_extra
from modules.loaders.precision import AS_STORED
from modules.loaders.torch_common.base import TorchLoader, inference
from modules.loaders.torch_common.trial import deviation, sample_texts, verdict
from modules.models.sizes import KvShape

logger = logging.getLogger(__name__)

_GROWTH = 512  # positions
_TRIAL_TOKENS = 24


def import_exllama(threads: int) -> Any:
    # The import compiles the package with ninja, which lies beside this Python.
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    api = import_extra("exl2")
    torch.set_num_threads(threads)  # The import sets it to 1.
    return api


class ExllamaLoader(TorchLoader, SlotLoader):
    mixed_prefill_chunk, prefill_chunk = 512, 1024

    def __init__(self, api: Any, folder: Path, info: ModelInfo, only_gpu: int | None) -> None:
        """Without `only_gpu`, the model is spread over all GPUs."""
        self._api, self.info = api, info
        config = api.ExLlamaV2Config(str(folder))
        config.max_seq_len = self._whole_blocks(self.info.context_size)
        config.no_sdpa = True  # ExLlamaV2 calls torch's attention without a causal mask.
        config.arch_compat_overrides(quiet=True)
        if config.sliding_window:  # Without flash-attn, all tokens of a pass get the last token's window.
            self.prefill_chunk = min(self.prefill_chunk, max(config.sliding_window // 8, 1))
            self.mixed_prefill_chunk = min(self.mixed_prefill_chunk, self.prefill_chunk)
        self._only_gpu, self._one_token_a_pass = only_gpu, False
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
            if self._only_gpu is None:  # This temporary cache reserves room on each GPU during the load.
                model.load_autosplit(self._api.ExLlamaV2Cache(model, max_seq_len=size.blocks * BLOCK_SIZE, lazy=True))
            else:
                model.load([0.0] * self._only_gpu + [torch.cuda.mem_get_info(self._only_gpu)[0] / 2**30])
        except (RuntimeError, AssertionError) as error:
            raise LoadError(
                f"{self.info.name} could not be loaded ({error}). If memory is short, lower --ctx-size."
            ) from None
        if problem := self._trial():
            logger.warning("Not using flash-attn or xformers with ExLlamaV2, because %s", problem)
            self._config.no_flash_attn = self._config.no_xformers = True
        if problem := problem and self._trial():
            logger.warning("ExLlamaV2 reads prompts one token at a time, because otherwise %s", problem)
            self._one_token_a_pass = True
            self.info = dataclasses.replace(self.info, method=f"{self.info.method}, one token at a time")

    def _trial(self) -> str | None:
        """Compares a prompt read in two passes with one read token by token, which needs no mask.

        Returns any problem.
        """
        text = sample_texts(self.info, [_TRIAL_TOKENS, 0])[0]

        def read(size: int) -> Logits:
            feeds = [Feed(text[at : at + size], at, min(size, len(text) - at)) for at in range(0, len(text), size)]
            try:
                return np.concatenate([self.forward(Batch([feed])) for feed in feeds])
            finally:
                self.release(0)

        expected = read(1)
        try:
            return verdict(deviation(read(len(text) // 2), expected), AS_STORED.tolerance)
        except RuntimeError as error:  # flash-attn raises this on a card that is too old for it.
            return str(error)

    def _logits(self, batch: Batch) -> torch.Tensor:
        rows = []
        for feed in batch.feeds:
            cache, end = self._caches.get(feed.slot), feed.end
            if cache is None or cache.max_seq_len < end:
                cache = self._caches[feed.slot] = self._new_cache(cache, feed.start, end)
            tokens = torch.tensor([feed.tokens], dtype=torch.long)
            for part in tokens.split(1 if self._one_token_a_pass else len(feed.tokens), 1):
                wanted = max(cache.current_seq_len + part.shape[1] - (end - feed.rows), 0)
                logits = self._model.forward(part, cache, preprocess_only=wanted == 0, last_id_only=wanted == 1)
                if wanted:
                    rows.append(logits[0, -wanted:])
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
