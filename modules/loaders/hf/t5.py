"""Runs T5's decoder for all sequences as one row of tokens, which transformers' own forward pass cannot."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from modules.loaders.contract import Feed, ModelInfo
from modules.loaders.hf.base import ModuleLoader
from modules.loaders.hf.key_values import KeyValues
from modules.loaders.options import LoadOptions


class _State(NamedTuple):
    source: list[list[torch.Tensor]]  # each layer's keys and values for the encoder's output
    written: KeyValues


def _heads(attention: Any, projection: Any, hidden: torch.Tensor) -> torch.Tensor:
    """From [tokens, width] to [heads, tokens, size]."""
    projected: torch.Tensor = projection(hidden)
    return projected.view(len(hidden), attention.n_heads, -1).transpose(0, 1)


def _attend(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    attended = scaled_dot_product_attention(query[None], keys[None], values[None], bias, scale=1.0)
    return attended[0].transpose(0, 1).flatten(1)


class T5Loader(ModuleLoader):
    def __init__(self, module: Any, info: ModelInfo, options: LoadOptions) -> None:
        super().__init__(module, info, options)
        self._states: dict[int, _State] = {}
        self._layers = [tuple(block.layer) for block in module.decoder.block]

    def _logits(self, feeds: Sequence[Feed]) -> torch.Tensor:
        tokens: list[int] = []
        wanted: list[int] = []
        spans = []
        for feed in feeds:
            own = slice(len(tokens), len(tokens) + len(feed.tokens))
            spans.append((self._state(feed), own, feed.start, self._position_bias(feed)))
            tokens += feed.tokens
            wanted += range(len(tokens) - feed.rows, len(tokens))
        decoder = self._module.decoder
        hidden = decoder.embed_tokens(self._tensor(tokens))
        for number, (looking_back, looking_across, feed_forward) in enumerate(self._layers):
            attention, normed = looking_back.SelfAttention, looking_back.layer_norm(hidden)
            query, key, value = (_heads(attention, part, normed) for part in (attention.q, attention.k, attention.v))
            attended = []
            for state, own, start, bias in spans:
                keys, values = state.written.extend(number, start, key[:, own], value[:, own])
                attended.append(_attend(query[:, own], keys, values, bias))
            hidden = hidden + attention.o(torch.cat(attended))

            attention = looking_across.EncDecAttention
            query = _heads(attention, attention.q, looking_across.layer_norm(hidden))
            attended = [_attend(query[:, own], *state.source[number]) for state, own, _, _ in spans]
            hidden = feed_forward(hidden + attention.o(torch.cat(attended)))
        hidden = decoder.final_layer_norm(hidden[wanted or [0]])
        if self._module.config.scale_decoder_outputs:
            hidden = hidden * hidden.shape[1] ** -0.5
        logits: torch.Tensor = self._module.lm_head(hidden)
        return logits[: len(wanted)]

    def _state(self, feed: Feed) -> _State:
        if feed.sequence not in self._states:
            encoded = self._module.get_encoder()(input_ids=self._tensor(feed.source)[None]).last_hidden_state[0]
            attentions = (looking_across.EncDecAttention for _, looking_across, _ in self._layers)
            source = [[_heads(each, part, encoded).contiguous() for part in (each.k, each.v)] for each in attentions]
            self._states[feed.sequence] = _State(source, KeyValues())
        return self._states[feed.sequence]

    def _position_bias(self, feed: Feed) -> torch.Tensor:
        """The first layer's serves them all. It also hides the positions that come later."""
        count, end = len(feed.tokens), feed.start + len(feed.tokens)
        bias: torch.Tensor = self._layers[0][0].SelfAttention.compute_bias(count, end, past_seen_tokens=feed.start)
        return (bias + bias.new_full((count, end), -torch.inf).triu(feed.start + 1)).contiguous()

    def truncate(self, sequence: int, length: int) -> int:
        return length

    def _copy(self, source: int, target: int, length: int) -> int:
        original = self._states[source]
        self._states[target] = _State(original.source, original.written.prefix(length))
        return length

    def release(self, sequence: int) -> None:
        self._states.pop(sequence, None)
