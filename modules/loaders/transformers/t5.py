"""Runs T5's decoder for all sequences as one row of tokens, which transformers' own forward pass cannot."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from modules.loaders.batch import Batch, Feed
from modules.loaders.contract import ModelInfo
from modules.loaders.torch_common.base import PagedModuleLoader
from modules.loaders.torch_common.paged_kv import Pages


def _heads(attention: Any, projection: Any, hidden: torch.Tensor) -> torch.Tensor:
    """Projects [tokens, width] to [heads, tokens, size]."""
    projected: torch.Tensor = projection(hidden)
    return projected.view(len(hidden), attention.n_heads, -1).transpose(0, 1)


def _attend(query: torch.Tensor, stored: list[torch.Tensor], bias: torch.Tensor | None = None) -> torch.Tensor:
    keys, values = stored
    attended = scaled_dot_product_attention(query[None], keys[None], values[None], bias, scale=1.0)
    return attended[0].transpose(0, 1).flatten(1)


class T5Loader(PagedModuleLoader):
    """Cross-attention keys and values have the same shape as self-attention ones, so they use the same blocks."""

    def __init__(self, module: Any, info: ModelInfo) -> None:
        super().__init__(module, info)
        self._layers = [tuple(block.layer) for block in module.decoder.block]

    def _logits(self, batch: Batch) -> torch.Tensor:
        for feed in batch.feeds:
            if feed.start == 0:
                self._encode(feed)
        sequences = [
            (span, Pages.of(feed.blocks, feed.end), self._position_bias(feed))
            for span, feed in zip(batch.spans, batch.feeds, strict=True)
        ]
        sources = [Pages.of(feed.source_blocks, len(feed.source)) for feed in batch.feeds]
        decoder, kv, slots = self._module.decoder, self._kv, self._tensor(batch.slot_mapping)
        hidden = decoder.embed_tokens(self._tensor(batch.tokens))
        for layer, (self_attention, cross_attention, feed_forward) in enumerate(self._layers):
            attention, normed = self_attention.SelfAttention, self_attention.layer_norm(hidden)
            query, key, value = (_heads(attention, part, normed) for part in (attention.q, attention.k, attention.v))
            kv.write(layer, slots, key, value)
            attended = [_attend(query[:, span], kv.read(layer, pages), bias) for span, pages, bias in sequences]
            hidden = hidden + attention.o(torch.cat(attended))

            attention = cross_attention.EncDecAttention
            query = _heads(attention, attention.q, cross_attention.layer_norm(hidden))
            attended = [
                _attend(query[:, span], kv.read(layer, pages)) for span, pages in zip(batch.spans, sources, strict=True)
            ]
            hidden = feed_forward(hidden + attention.o(torch.cat(attended)))
        hidden = decoder.final_layer_norm(hidden[batch.logit_rows.tolist() or [0]])  # The modules take no empty input.
        if self._module.config.scale_decoder_outputs:
            hidden = hidden * hidden.shape[1] ** -0.5
        logits: torch.Tensor = self._module.lm_head(hidden)
        return logits[: len(batch.logit_rows)]

    def _encode(self, feed: Feed) -> None:
        source = Batch([Feed(feed.source, 0, 0, feed.source_blocks)])
        encoded = self._module.get_encoder()(input_ids=self._tensor(source.tokens)[None]).last_hidden_state[0]
        slots = self._tensor(source.slot_mapping)
        for layer, (_, cross_attention, _) in enumerate(self._layers):
            attention = cross_attention.EncDecAttention
            self._kv.write(layer, slots, *(_heads(attention, part, encoded) for part in (attention.k, attention.v)))

    def _position_bias(self, feed: Feed) -> torch.Tensor:
        """Returns the relative position bias, with a causal mask. All layers use the first layer's bias."""
        count, end = len(feed.tokens), feed.end
        bias: torch.Tensor = self._layers[0][0].SelfAttention.compute_bias(count, end, past_seen_tokens=feed.start)
        return (bias + bias.new_full((count, end), -torch.inf).triu(feed.start + 1)).contiguous()
