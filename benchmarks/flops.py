"""Floating-point operations of a transformer's matrix products, from its config. A multiply-add counts two."""

from typing import Any

_UNGATED = ("gpt2", "gpt_neox", "opt", "bart", "marian", "phi")


class Flops:
    def __init__(self, config: Any) -> None:
        def first(*names: str) -> int:
            return next((value for name in names if (value := getattr(config, name, None))), 0)

        hidden, heads = config.hidden_size, config.num_attention_heads
        head_size = first("head_dim", "d_kv") or hidden // heads
        self._queries = heads * head_size
        self._keys_and_values = 4 * hidden * head_size * (first("num_key_value_heads") or heads)
        self._queries_and_output = 4 * hidden * self._queries
        is_gated = getattr(config, "is_gated_act", config.model_type not in _UNGATED)
        width = first("intermediate_size", "d_ff", "decoder_ffn_dim", "ffn_dim", "n_inner") or 4 * hidden
        self._layer = self._keys_and_values + self._queries_and_output + 2 * hidden * width * (3 if is_gated else 2)
        self._layers = first("num_decoder_layers", "decoder_layers", "num_hidden_layers")
        self._encoder_layers = config.num_hidden_layers if config.is_encoder_decoder else 0
        self._head = 2 * hidden * config.vocab_size

    def request(self, prompt: int, reply: int, rows: int) -> float:
        """`rows` positions were computed for the reply, each taken to lie halfway through it."""
        attention = 4 * self._queries  # for each position seen
        if not self._encoder_layers:
            reading = (prompt - 1) * self._layers * (self._layer + attention * prompt / 2)
            return reading + rows * (self._layers * (self._layer + attention * (prompt + reply / 2)) + self._head)
        encoder = self._encoder_layers * (self._layer + attention * prompt) + self._layers * self._keys_and_values
        decoder = self._layer + self._queries_and_output + attention * (prompt + reply / 2)
        return prompt * encoder + rows * (self._layers * decoder + self._head)
