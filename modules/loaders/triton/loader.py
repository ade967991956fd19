"""Runs a packed batch with Triton's attention, from a graph if there is one for its size."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any

import torch

from modules.loaders.batch import Batch, blocks_for
from modules.loaders.contract import CacheSize, Logits, ModelInfo
from modules.loaders.torch_common.base import inference
from modules.loaders.torch_common.forward import Forward
from modules.loaders.torch_common.hidden_state_hook import HiddenStateHook
from modules.loaders.torch_common.packed import PackedLoader
from modules.loaders.torch_common.trial import Trial, verdict
from modules.loaders.triton.attention import TritonAttention
from modules.loaders.triton.graphs import WIDTHS, Action, Capture, Graphs
from modules.loaders.triton.inputs import Shape

logger = logging.getLogger(__name__)


class GpuLoader(PackedLoader):
    is_asynchronous = True

    def __init__(self, module: Any, info: ModelInfo, forward: Forward) -> None:
        super().__init__(module, info, forward)
        self._method = info.method
        self._is_old_card = self._device.type == "cuda" and module.dtype != torch.bfloat16
        self._graphs: Graphs | None = None
        self.graphs_deviation = math.nan  # how far the graphs' logits were off in their trial
        self._capturing: tuple[Capture, Trial, Sequence[int]] | None = None

    def use_graphs(self, capture: Capture, trial: Trial, widths: Sequence[int] = WIDTHS) -> None:
        """Turns CUDA graphs on. They hold the cache's addresses, so `allocate` captures and tries them."""
        self._capturing = capture, trial, widths

    def allocate(self, size: CacheSize) -> None:
        self._graphs = None
        super().allocate(size)
        if self._capturing is None:
            return
        capture, trial, widths = self._capturing
        self._kv.reach(size.blocks - 1)
        try:
            with inference():
                sizes = blocks_for(self.info.context_size), len(self.info.vocabulary)
                self._graphs = Graphs(self._step, capture, self._device, *sizes, widths)
            self.graphs_deviation = trial.worst(self)
            problem = verdict(self.graphs_deviation, trial.limit)
        except MemoryError:
            problem = "they need the whole cache at once, and it does not fit; lower --ctx-size or --cache-size"
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        self.info = dataclasses.replace(self.info, method=self._method if problem else f"{self._method}, CUDA graphs")
        if problem:
            logger.warning("Not using CUDA graphs, because %s", problem)
            self._graphs = None
            super().allocate(size)

    def forward(self, batch: Batch) -> Logits:
        return self.forward_while(batch, lambda: None)

    def forward_while(self, batch: Batch, meanwhile: Action) -> Logits:
        is_plain = not (batch.steered or batch.hidden_state_spans or batch.image_spans)
        with inference():
            logits = self._graphs.run(batch, meanwhile) if self._graphs and is_plain else None
        if logits is None:
            meanwhile()  # Without a graph the GPU keeps up with Python, so there is no later wait to use.
            return super().forward(batch)
        return logits

    def _logits(self, batch: Batch) -> torch.Tensor:
        if batch.image_spans or batch.rope_positions.ndim > 1:  # Triton's attention is causal, and knows no M-RoPE
            return super()._logits(batch)
        shape = Shape.of(batch.feeds)
        array = shape.placed(batch.feeds)
        array[: shape.tokens] = batch.tokens
        hook = HiddenStateHook.if_needed(batch, self._device)
        return self._step(shape, torch.from_numpy(array).to(self._device), batch.logit_rows.tolist(), hook)

    def _step(
        self, shape: Shape, array: torch.Tensor, rows: list[int] | None = None, hook: HiddenStateHook | None = None
    ) -> torch.Tensor:
        inputs = shape.views(array)
        tokens, positions = (each[: shape.tokens].long() for each in (inputs.tokens, inputs.positions))
        return self._forward(tokens, positions, rows, TritonAttention(self._kv, shape, array, self._is_old_card), hook)
