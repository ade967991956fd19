"""Feeds llama.cpp batches of several sequences, and leaves the sampling to Tiller."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from modules.errors import LoadError
from modules.loaders.contract import Feed, Loader, Logits, ModelInfo
from modules.loaders.gguf.file import GgufFile
from modules.loaders.options import LoadOptions
from modules.loaders.spec import KvShape

logger = logging.getLogger(__name__)

_BATCH = 512  # llama.cpp aborts the process on a larger one


class GgufLoader(Loader):
    def __init__(self, path: Path, options: LoadOptions) -> None:
        if options.lora:
            raise LoadError("--lora takes a PEFT adapter for a safetensors model; it cannot be applied to a GGUF file.")
        gpu_layers = 0 if options.device == "cpu" else options.gpu_layers
        self._file = file = GgufFile(path, gpu_layers)
        self._api = api = file.api
        if api.llama_model_has_encoder(file.model):
            raise LoadError(f"{path.name} is an encoder-decoder model; load its safetensors version instead.")
        on_gpu = gpu_layers != 0 and api.llama_supports_gpu_offload()
        if not on_gpu and (gpu_layers > 0 or options.device.startswith("cuda")):
            logger.warning("This llama-cpp-python was built without GPU support; the model runs on the CPU")
        if on_gpu:
            self.mixed_prefill_chunk = self.prefill_chunk = _BATCH
        else:
            options.check_memory(path.stat().st_size, "as it is", "a smaller quantisation or a smaller model")
        context_size = options.context_size(api.llama_model_n_ctx_train(file.model))
        method = f"GGUF on the {'GPU' if on_gpu else 'CPU'}, llama.cpp"
        self.info = ModelInfo(options.model or path.name, method, file.vocabulary(), context_size)
        self.can_rollback = not (api.llama_model_is_recurrent(file.model) or api.llama_model_is_hybrid(file.model))
        self.max_sequences = min(2 * options.parallel + 2, api.llama_max_parallel_sequences())
        head_size = api.llama_model_n_embd(file.model) // max(api.llama_model_n_head(file.model), 1)
        kv = KvShape(api.llama_model_n_layer(file.model), api.llama_model_n_head_kv(file.model), head_size)
        token_bytes = kv.token_bytes(2)
        # llama.cpp claims its whole cache at once, so the default is the least that always suffices.
        has_budget = options.cache_size is not None
        self.cache_tokens = (
            options.cache_tokens(context_size, token_bytes) if has_budget else max(2 * context_size, 4096)
        )
        self._context = self._new_context(options.thread_count)
        self._memory = api.llama_get_memory(self._context)
        self._batch = api.llama_batch_init(_BATCH, 0, 1)
        self._slots: dict[int, int] = {}

    def _new_context(self, threads: int) -> int:
        parameters = self._api.llama_context_default_params()
        parameters.n_ctx = self.cache_tokens + _BATCH
        parameters.n_batch = parameters.n_ubatch = _BATCH
        parameters.n_seq_max = self.max_sequences
        parameters.n_threads = parameters.n_threads_batch = threads
        parameters.kv_unified = True  # or copying part of a sequence aborts
        parameters.swa_full = True  # or a sliding window cannot go back
        context: int = self._api.llama_init_from_model(self._file.model, parameters)
        if not context:
            raise LoadError(
                f"A cache of {self.cache_tokens} tokens does not fit in memory; lower --ctx-size or --cache-size."
            )
        return context

    def forward(self, feeds: Sequence[Feed]) -> Logits:
        entries = [
            (token, feed.start + offset, self._slot(feed.sequence), offset >= len(feed.tokens) - feed.rows)
            for feed in feeds
            for offset, token in enumerate(feed.tokens)
        ]
        if len(entries) <= _BATCH:
            return self._decode(entries)
        return np.concatenate([self._decode(entries[at : at + _BATCH]).copy() for at in range(0, len(entries), _BATCH)])

    def _decode(self, entries: list[tuple[int, int, int, bool]]) -> Logits:
        batch = self._batch
        batch.n_tokens = len(entries)
        for index, (token, position, slot, wanted) in enumerate(entries):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position, wanted
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, slot
        status = self._api.llama_decode(self._context, batch)
        if status != 0:
            raise MemoryError if status in (1, -2) else RuntimeError(f"llama.cpp failed with status {status}")
        shape = (sum(entry[3] for entry in entries), len(self.info.vocabulary))
        if shape[0] == 0:
            return np.empty(shape, np.float32)
        return np.ctypeslib.as_array(self._api.llama_get_logits(self._context), shape)

    def truncate(self, sequence: int, length: int) -> int:
        slot = self._slot(sequence)
        if self._api.llama_memory_seq_rm(self._memory, slot, length, -1):
            return length
        self._api.llama_memory_seq_rm(self._memory, slot, -1, -1)
        return 0

    def copy(self, source: int, target: int, length: int) -> int:
        self._api.llama_memory_seq_cp(self._memory, self._slot(source), self._slot(target), -1, -1)
        return self.truncate(target, length)

    def release(self, sequence: int) -> None:
        if sequence in self._slots:
            self._api.llama_memory_seq_rm(self._memory, self._slots.pop(sequence), -1, -1)

    def _slot(self, sequence: int) -> int:
        if sequence not in self._slots:
            self._slots[sequence] = min(set(range(self.max_sequences)) - set(self._slots.values()))
        return self._slots[sequence]
