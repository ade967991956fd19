"""The loader around the fused step: it keeps the memory of the cache's blocks, and the step's scratch space."""

import numpy as np
from numpy.typing import NDArray

from modules.loaders.batch import BLOCK_SIZE, Batch, Ints
from modules.loaders.contract import CacheSize, Logits, ModelInfo, PagedLoader
from modules.loaders.fused import step
from modules.loaders.fused.layout import Inputs, Scratch
from modules.loaders.fused.model import FusedModel
from modules.loaders.fused.packing import padded
from modules.loaders.fused.rope import cos_sin_table
from modules.loaders.fused.tiles import ELEMENT_BYTES
from modules.loaders.memory import default_cpu_cache_bytes
from modules.native.memory import aligned_bytes
from modules.native.work_queue import new_work_queue

_ATTENTION_ROWS = 24
_SKEW = 16  # floats added to a row, so that rows do not all compete for one set of the cache


def _floats(*shape: int) -> NDArray[np.float32]:
    return aligned_bytes(4 * int(np.prod(shape))).view(np.float32).reshape(shape)


class FusedLoader(PagedLoader):
    def __init__(self, fused: FusedModel, info: ModelInfo, threads: int) -> None:
        self.info, self._fused, self._threads = info, fused, threads
        self._model = model = fused.arguments
        self.token_bytes = fused.spec.kv.token_bytes(ELEMENT_BYTES[model.cache_kind])
        self.default_cache_bytes = default_cpu_cache_bytes()
        self._cos_sin = cos_sin_table(fused.spec.rope, model.head_size, info.context_size + 1)
        self._group_tokens = max(_ATTENTION_ROWS // (model.heads // model.kv_heads), 1)
        self._scratch = self._new_scratch(self.prefill_chunk)
        self._logits = _floats(0, int(model.matrices[-1]["outputs"]))
        self.allocate(CacheSize(0))

    def allocate(self, size: CacheSize) -> None:
        self._blocks: list[NDArray[np.uint8]] = []
        self._addresses: Ints = np.empty(0, np.int64)

    def forward(self, batch: Batch) -> Logits:
        rows, most = len(batch.logit_rows), self._group_tokens
        groups = [(at, min(most, span.stop - at)) for span in batch.spans for at in range(span.start, span.stop, most)]
        self._reach(max(max(feed.blocks) for feed in batch.feeds))
        if len(batch.tokens) > len(self._scratch.delta):
            self._scratch = self._new_scratch(padded(len(batch.tokens)))
        if rows > len(self._logits):
            self._logits = _floats(rows, self._logits.shape[1])
        inputs = Inputs(
            hidden=self._fused.embed(batch.tokens),
            positions=batch.positions,
            cos_sin=self._cos_sin[batch.positions],  # also refuses a position that the scratch space has no room for
            feed_indices=batch.feed_indices,
            blocks=self._addresses[batch.block_tables],
            groups=np.array(groups, np.int64),
            logit_rows=batch.logit_rows,
            logits=self._logits,
        )
        queue = new_work_queue(step.phase_count(len(self._model.windows)))
        step.forward(self._model, inputs, self._scratch, queue, self._threads)
        logits = self._logits[:rows, : len(self.info.vocabulary)]
        if self._fused.spec.logit_divisor != 1:
            logits /= self._fused.spec.logit_divisor
        return logits

    def copy_block(self, source: int, target: int) -> None:
        self._reach(target)
        self._blocks[target][:] = self._blocks[source]

    def _reach(self, block: int) -> None:
        """Takes memory for the blocks up to this one."""
        if block >= len(self._blocks):
            new = [aligned_bytes(BLOCK_SIZE * self.token_bytes) for _ in range(len(self._blocks), block + 1)]
            self._addresses = np.append(self._addresses, np.array([each.ctypes.data for each in new], np.int64))
            self._blocks += new

    def _new_scratch(self, tokens: int) -> Scratch:
        model, layers = self._model, self._model.matrices[:-1]
        rows = self._group_tokens * (model.heads // model.kv_heads)
        return Scratch(
            activations=_floats(tokens, int(layers["depth"].max()) + _SKEW).view(np.uint8),
            wide=_floats(tokens, 3 * int(layers["outputs"].max()) + _SKEW),
            delta=_floats(tokens, model.norms.shape[1] + _SKEW),
            heads=_floats(self._threads, rows, model.head_size),
            scores=_floats(self._threads, rows, padded(len(self._cos_sin)) + _SKEW),
        )
