"""Runs all sequences as one row of tokens, with an attention function that keeps them apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface

from modules.loaders.contract import Feed, ModelInfo
from modules.loaders.hf.base import ModuleLoader
from modules.loaders.hf.key_values import KeyValues
from modules.loaders.options import LoadOptions

ATTENTION = "tiller_packed"


@dataclass
class _Pass:
    spans: list[tuple[KeyValues, int, int]]  # each sequence's cache, length so far and number of new tokens
    layer: int = 0
    saw_window: bool = False


def _attend_one(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float, window: int | None, cap: float | None
) -> torch.Tensor:
    """[heads, tokens, size] each; the queries are the last tokens."""
    heads, count, _ = query.shape
    if window is not None:
        keys, values = keys[:, -(window + count - 1) :], values[:, -(window + count - 1) :]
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
    results, first = [], 0
    for cache, start, count in current.spans:
        own = slice(first, first + count)
        keys, values = cache.extend(current.layer, start, key[0, :, own], value[0, :, own])
        results.append(_attend_one(query[0, :, own], keys, values, scale, window, options.get("softcap")))
        first += count
    current.layer += 1
    return torch.cat(results, dim=1).transpose(0, 1)[None].contiguous(), None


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


class PackedLoader(ModuleLoader):
    def __init__(self, module: Any, info: ModelInfo, options: LoadOptions) -> None:
        super().__init__(module, info, options)
        self._caches: dict[int, KeyValues] = {}
        config = module.config.get_text_config(decoder=True)
        has_window = getattr(config, "sliding_window", None) and getattr(config, "use_sliding_window", True)
        self._needs_window = has_window and "sliding_attention" in (
            getattr(config, "layer_types", None) or ["sliding_attention"]
        )
        AttentionInterface.register(ATTENTION, _attention)
        module.set_attn_implementation(ATTENTION)

    def _logits(self, feeds: Sequence[Feed]) -> torch.Tensor:
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        current = _Pass([])
        for feed in feeds:
            tokens += feed.tokens
            positions += range(feed.start, feed.start + len(feed.tokens))
            wanted += range(len(tokens) - feed.rows, len(tokens))
            current.spans.append((self._caches.setdefault(feed.sequence, KeyValues()), feed.start, len(feed.tokens)))
        logits: torch.Tensor = self._module(
            input_ids=self._tensor(tokens)[None],
            position_ids=self._tensor(positions)[None],
            logits_to_keep=self._tensor(wanted or [0]),
            use_cache=False,
            tiller_pass=current,
        ).logits
        if self._needs_window and not current.saw_window:
            raise NotImplementedError("the model does not tell its attention function of its sliding window")
        return logits[0, : len(wanted)]

    def truncate(self, sequence: int, length: int) -> int:
        return length

    def _copy(self, source: int, target: int, length: int) -> int:
        self._caches[target] = self._caches[source].prefix(length)
        return length

    def release(self, sequence: int) -> None:
        self._caches.pop(sequence, None)
