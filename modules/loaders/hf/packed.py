"""Runs all sequences as one row of tokens, with an attention function that keeps them apart."""

import sys
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface

from modules.loaders.batch import Batch
from modules.loaders.contract import ModelInfo
from modules.loaders.hf.base import PagedModuleLoader
from modules.loaders.hf.cpu_attention import paged_attention
from modules.loaders.hf.paged_kv import PagedKv, Pages

ATTENTION = "tiller_packed"
_MAX_IN_PLACE = 8  # tokens. For more, torch's products repay the copying of the blocks.


class _Pass:
    """What the attention function needs to know of a batch. It is worked out once, for all layers."""

    def __init__(self, kv: PagedKv, batch: Batch, slots: torch.Tensor, max_in_place: int) -> None:
        """Feeds of up to `max_in_place` tokens are left to the CPU's kernel."""
        self.kv, self.slots, self.positions = kv, slots, batch.positions
        is_short = np.array([len(feed.tokens) <= max_in_place for feed in batch.feeds])
        self.in_place = np.flatnonzero(is_short[batch.feed_indices])
        self.tables = batch.block_tables[batch.feed_indices[self.in_place]]
        self.others = [
            (span, Pages.of(feed.blocks, feed.end))
            for span, feed, short in zip(batch.spans, batch.feeds, is_short, strict=True)
            if not short
        ]
        self.layer, self.saw_window = 0, False


def _attend_one(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float, window: int | None, cap: float | None
) -> torch.Tensor:
    """[heads, tokens, size] each; the queries are the last tokens."""
    heads, count, _ = query.shape
    kv_heads, length, _ = keys.shape
    mask = None
    if count > 1:
        mask = torch.ones(count, length, dtype=torch.bool, device=query.device).tril(length - count)
        mask = (mask if window is None else mask.triu(length - count - window + 1)).repeat(heads // kv_heads, 1)
    query = query.reshape(kv_heads, -1, query.shape[2])  # heads that share keys become more rows
    if cap is None:
        result = torch.nn.functional.scaled_dot_product_attention(
            query[None], keys[None], values[None], mask, scale=scale
        )
    else:
        scores = torch.tanh((query @ keys.mT).float() * (scale / cap)) * cap
        scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
        result = scores.softmax(-1).to(values.dtype) @ values
    return result.reshape(heads, count, -1)


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: None, **options: Any
) -> tuple[torch.Tensor, None]:
    current: _Pass = options["tiller_pass"]
    scale, window = options.get("scaling") or query.shape[-1] ** -0.5, options.get("sliding_window")
    current.saw_window |= window is not None
    cap, layer = options.get("softcap"), current.layer
    current.layer += 1
    current.kv.write(layer, current.slots, key[0], value[0])
    out = query.new_empty(query.shape[2], query.shape[1], value.shape[3])
    if len(current.in_place):
        queries = query[0].transpose(0, 1).contiguous().numpy()
        stored_keys, stored_values = (tensor.numpy() for tensor in current.kv.stored(layer))
        places = (current.in_place, current.positions, current.tables, window or sys.maxsize)
        paged_attention(queries, stored_keys, stored_values, *places, float(scale), float(cap or 0), out.numpy())
    for span, pages in current.others:
        first_seen = 0 if window is None else max(pages.length - (span.stop - span.start) + 1 - window, 0)
        keys, values = current.kv.read(layer, pages, first_seen)
        out[span] = _attend_one(query[0, :, span], keys, values, scale, window, cap).transpose(0, 1)
    return out[None], None


def may_be_packed(module: Any) -> bool:
    """Rules out what a short trial cannot show: behaviour that begins far into a sequence."""
    config = module.config.get_text_config(decoder=True)
    rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    return (
        not module.config.is_encoder_decoder
        and module.is_backend_compatible()
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
        and not getattr(config, "attention_chunk_size", None)
        and rope_type not in ("dynamic", "longrope")
    )


class PackedLoader(PagedModuleLoader):
    def __init__(self, module: Any, info: ModelInfo) -> None:
        super().__init__(module, info)
        config = module.config.get_text_config(decoder=True)
        has_window = getattr(config, "sliding_window", None) and getattr(config, "use_sliding_window", True)
        self._needs_window = has_window and "sliding_attention" in (
            getattr(config, "layer_types", None) or ["sliding_attention"]
        )
        self._max_in_place = _MAX_IN_PLACE if self._device.type == "cpu" else 0
        AttentionInterface.register(ATTENTION, _attention)
        module.set_attn_implementation(ATTENTION)

    def _logits(self, batch: Batch) -> torch.Tensor:
        current = _Pass(self._kv, batch, self._tensor(batch.slot_mapping), self._max_in_place)
        logits: torch.Tensor = self._module(
            input_ids=self._tensor(batch.tokens)[None],
            position_ids=self._tensor(batch.positions)[None],
            logits_to_keep=self._logit_rows(batch),
            use_cache=False,
            tiller_pass=current,
        ).logits
        if self._needs_window and not current.saw_window:
            raise NotImplementedError("the model does not tell its attention function of its sliding window")
        return logits[0, : len(batch.logit_rows)]
