"""Qwen3 and its mixture of experts, which norm each head's query and key."""

from dataclasses import replace
from typing import Literal

from pydantic import AliasChoices, Field, PositiveInt

from modules.models.families.qwen2 import QwenWindows
from modules.models.family import Family
from modules.models.layers.attention import Attention
from modules.models.layers.feed_forward import Experts


class Qwen3(QwenWindows):
    model_type = architecture = "qwen3"

    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), qk_norm=True)


class Qwen3Moe(Family):
    model_type, architecture = "qwen3_moe", "qwen3moe"

    num_key_value_heads: PositiveInt | None = 4
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    num_local_experts: PositiveInt | None = Field(
        128, validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    num_experts_per_tok: int = 8
    moe_intermediate_size: PositiveInt | None = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: tuple[()] | None = None

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), qk_norm=True)

    def experts(self) -> Experts:
        """A GGUF file does not say whether the shares are normalised, and llama.cpp always does so."""
        return replace(super().experts(), normalises_shares=self.norm_topk_prob or self.is_gguf)
