"""Runs a packed batch with torch's attention, and on a CPU with a kernel for the short feeds."""

import sys
from typing import Any

import numpy as np
import torch

from modules.loaders.batch import Batch
from modules.loaders.contract import ModelInfo
from modules.loaders.torch_common.base import PagedModuleLoader
from modules.loaders.torch_common.forward import Forward
from modules.loaders.torch_common.hidden_state_hook import HiddenStateHook
from modules.loaders.torch_common.paged_kv import PagedKv, Pages

_MAX_IN_PLACE = 8  # For a feed of more tokens, torch's faster products are worth copying the blocks.


class _TorchAttention:
    """The attention of one step. It works out the batch's layout once, for all layers."""

    def __init__(self, kv: PagedKv, batch: Batch, slots: torch.Tensor, max_in_place: int) -> None:
        """Feeds of up to `max_in_place` tokens are left to the CPU's kernel."""
        self.kv, self.slots, self.positions = kv, slots, batch.positions
        self.last_seen = torch.from_numpy(batch.last_seen).to(slots.device)
        is_short = np.array([len(feed.tokens) <= max_in_place and not feed.features for feed in batch.feeds])
        self.in_place = np.flatnonzero(is_short[batch.feed_indices])
        self.tables = batch.block_tables[batch.feed_indices[self.in_place]]
        self.others = [
            (span, Pages.of(feed.blocks, feed.end))
            for span, feed, short in zip(batch.spans, batch.feeds, is_short, strict=True)
            if not short
        ]

    def __call__(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        window: int | None,
        cap: float | None,
    ) -> torch.Tensor:
        self.kv.write(layer, self.slots, key.transpose(0, 1), value.transpose(0, 1))
        out = query.new_empty(*query.shape[:2], value.shape[2])
        if len(self.in_place):
            from modules.loaders.torch_common.cpu_attention import (
                paged_attention,  # This import is late because a GPU needs none of the CPU's kernels.
            )

            queries, stored_keys, stored_values = (
                tensor.numpy() for tensor in (query.contiguous(), *self.kv.stored(layer))
            )
            places = (self.in_place, self.positions, self.tables, window or sys.maxsize)
            paged_attention(queries, stored_keys, stored_values, *places, float(scale), float(cap or 0), out.numpy())
        for span, pages in self.others:
            first_seen = 0 if window is None else max(pages.length - (span.stop - span.start) + 1 - window, 0)
            keys, values = self.kv.read(layer, pages, first_seen)
            own, last_seen = query[span].transpose(0, 1), self.last_seen[span].to(query.device) - first_seen
            out[span] = _attend_one(own, keys, values, last_seen, scale, window, cap).transpose(0, 1)
        return out


def _attend_one(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    last_seen: torch.Tensor,
    scale: float,
    window: int | None,
    cap: float | None,
) -> torch.Tensor:
    """Computes one sequence's attention. The tensors are [heads, tokens, size], and the queries are the last tokens."""
    heads, count, _ = query.shape
    kv_heads, length, _ = keys.shape
    mask = None
    if count > 1:
        mask = torch.arange(length, device=query.device) <= last_seen[:, None]
        mask = (mask if window is None else mask.triu(length - count - window + 1)).repeat(heads // kv_heads, 1)
    query = query.reshape(kv_heads, -1, query.shape[2])  # Heads that share keys become extra rows.
    if cap is None:
        result = torch.nn.functional.scaled_dot_product_attention(
            query[None], keys[None], values[None], mask, scale=scale
        )
    else:
        scores = torch.tanh((query @ keys.mT).float() * (scale / cap)) * cap
        scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
        result = scores.softmax(-1).to(values.dtype) @ values
    return result.reshape(heads, count, -1)


class PackedLoader(PagedModuleLoader):
    def __init__(self, module: Any, info: ModelInfo, forward: Forward) -> None:
        super().__init__(module, info)
        self._forward = forward
        self._max_in_place = _MAX_IN_PLACE if self._device.type == "cpu" else 0

    def _logits(self, batch: Batch) -> torch.Tensor:
        attention = _TorchAttention(self._kv, batch, self._tensor(batch.slot_mapping), self._max_in_place)
        tokens, positions = self._tensor(batch.tokens), self._tensor(batch.rope_positions)
        return self._forward(
            tokens, positions, batch.logit_rows.tolist(), attention, HiddenStateHook.if_needed(batch, self._device)
        )
