"""The loader around the fused step: it keeps the memory of the cache's blocks, and the step's scratch space."""

import numba
import numpy as np
from numpy.typing import NDArray

from modules.hardware.free_memory import default_cpu_cache_bytes
from modules.kernels.matmul import ROWS_AT_ONCE, Floats
from modules.kernels.packing import padded
from modules.loaders.batch import BLOCK_SIZE, Batch, Feed, Ints, blocks_for
from modules.loaders.contract import CacheSize, Logits, ModelInfo, PagedLoader
from modules.loaders.cpu import step
from modules.loaders.cpu.arguments import Inputs, Scratch
from modules.loaders.cpu.attention import head_bytes, move_kv
from modules.loaders.cpu.model import FusedModel
from modules.models.rope import turn_by
from modules.native.memory import aligned_bytes
from modules.native.work_queue import new_work_queue

_ATTENTION_ROWS = 24
_SKEW = 16  # floats added to a row, so that rows do not all compete for one set of the cache


def _floats(*shape: int) -> NDArray[np.float32]:
    return aligned_bytes(4 * int(np.prod(shape))).view(np.float32).reshape(shape)


class FusedLoader(PagedLoader):
    can_shift = True

    def __init__(self, fused: FusedModel, cos_sin: Floats, info: ModelInfo, threads: int) -> None:
        self.info, self.fused, self.cos_sin, self._threads = info, fused, cos_sin, threads
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        self._model = model = fused.arguments
        self.token_bytes = 2 * fused.spec.kv.layers * model.kv_heads * head_bytes(model)
        self.state_shape: tuple[int, int] = fused.spec.kv.layers, fused.spec.hidden_size
        self.default_cache_bytes = default_cpu_cache_bytes()
        self._group_tokens = max(_ATTENTION_ROWS // (model.heads // model.kv_heads), 1)
        self._scratch = self._new_scratch(self.prefill_chunk)
        self._logits = _floats(0, int(model.matrices[-1]["outputs"]))
        self.allocate(CacheSize(0))
        self.forward(Batch([Feed([0], 0, 1, [0])]))  # so that no request waits for the compiler

    def allocate(self, size: CacheSize) -> None:
        self._blocks: list[NDArray[np.uint8]] = []
        self._addresses: Ints = np.empty(0, np.int64)

    def forward(self, batch: Batch) -> Logits:
        rows, most = len(batch.logit_rows), self._group_tokens
        groups = [(at, min(most, span.stop - at)) for span in batch.spans for at in range(span.start, span.stop, most)]
        self._reach(max(max(feed.blocks) for feed in batch.feeds))
        if len(batch.tokens) > len(self._scratch.choices):
            self._scratch = self._new_scratch(padded(len(batch.tokens)))
        if rows > len(self._logits):
            self._logits = _floats(rows, self._logits.shape[1])
        controls = np.full(len(batch.tokens), -1, np.int64)
        for index, (span, _) in enumerate(batch.steered):
            controls[span] = index
        inputs = Inputs(
            hidden=self.fused.embed(batch),
            positions=batch.positions,
            last_seen=batch.last_seen,
            cos_sin=self.cos_sin[batch.positions],  # also refuses a position that the scratch space has no room for
            feed_indices=batch.feed_indices,
            blocks=self._addresses[batch.block_tables],
            groups=np.array(groups, np.int64),
            logit_rows=batch.logit_rows,
            logits=self._logits,
            controls=controls,
            directions=np.array([each for _, each in batch.steered], np.float32).reshape(-1, *self.state_shape),
            states=np.zeros((len(batch.tokens) if batch.probed else 0, *self.state_shape), np.float32),
        )
        queue = new_work_queue(step.phase_count(len(self._model.windows)))
        step.forward(self._model, inputs, self._scratch, queue, self._threads)
        for span, states in batch.probed:
            states[:] = inputs.states[span]
        logits = self._logits[:rows, : len(self.info.vocabulary)]
        if self.fused.spec.logit_divisor != 1:
            logits /= self.fused.spec.logit_divisor
        if cap := self.fused.spec.logit_cap:
            np.multiply(np.tanh(logits / cap), cap, out=logits)
        return logits

    def copy_block(self, source: int, target: int) -> None:
        self._reach(target)
        self._blocks[target][:] = self._blocks[source]

    def save_kv(self, source: Feed) -> tuple[int, list[NDArray[np.uint8]]]:
        blocks = source.blocks[source.start // BLOCK_SIZE : blocks_for(source.end)]
        return source.start, [self._blocks[block].copy() for block in blocks]

    def restore_kv(self, saved: tuple[int, list[NDArray[np.uint8]]], target: Feed) -> None:
        self._reach(max(target.blocks))
        start, blocks = saved
        sources, targets = (
            np.array([each.ctypes.data for each in blocks], np.int64),
            self._addresses[list(target.blocks)],
        )
        turn = turn_by(self.cos_sin, target.start - start)
        move_kv(self._model, turn, sources, start % BLOCK_SIZE, targets, target.start, len(target.tokens))

    def _reach(self, block: int) -> None:
        """Takes memory for the blocks up to this one."""
        if block >= len(self._blocks):
            new = [aligned_bytes(BLOCK_SIZE * self.token_bytes) for _ in range(len(self._blocks), block + 1)]
            self._addresses = np.append(self._addresses, np.array([each.ctypes.data for each in new], np.int64))
            self._blocks += new

    def _new_scratch(self, tokens: int) -> Scratch:
        model, spec = self._model, self.fused.spec
        group, rows = self._group_tokens * (model.heads // model.kv_heads), tokens * (1 + spec.experts_per_token)
        depth = max(spec.hidden_size, model.mlp_size, model.heads * model.head_size)
        outputs = max((model.heads + 2 * model.kv_heads) * model.head_size, 2 * model.mlp_size, padded(spec.experts))
        return Scratch(
            floats=_floats(rows, depth + _SKEW),
            quants=_floats(rows, padded(depth * 3 // 8) + _SKEW).view(np.uint8),
            wide=_floats(rows, outputs + _SKEW),
            delta=_floats(rows, spec.hidden_size + _SKEW),
            heads=_floats(self._threads, group, model.head_size),
            scores=_floats(self._threads, group, padded(len(self.cos_sin)) + _SKEW),
            choices=np.zeros((tokens, spec.experts_per_token), np.int64),
            shares=_floats(tokens, spec.experts_per_token),
            expert_rows=np.zeros(spec.experts, np.int64),
            pieces=np.zeros((spec.experts + rows // ROWS_AT_ONCE, 3), np.int64),
            piece_counts=np.zeros(spec.kv.layers, np.int64),
        )
