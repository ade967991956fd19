"""Granite 3 and its mixture of experts: Llama with multipliers for embeddings, scores, residuals and logits."""

from dataclasses import replace
from types import MappingProxyType

from pydantic import PositiveFloat, PositiveInt

from modules.models.family import Family
from modules.models.spec import Attention


class _Multipliers(Family):
    gguf_permutes_heads = True

    attention_bias: bool = False
    attention_multiplier: float | None = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0


class Granite(_Multipliers):
    model_type = architecture = "granite"
    gguf_keys = MappingProxyType({"rope.scaling.finetuned": "uses_rope"})  # llama.cpp reuses that key as a switch.

    mlp_bias: bool = False
    uses_rope: bool = True

    def attention(self, index: int) -> Attention:
        attention = super().attention(index)
        return attention if self.uses_rope else replace(attention, rope=None)


class GraniteMoe(_Multipliers):
    model_type = architecture = "granitemoe"

    num_local_experts: PositiveInt | None = 8
    num_experts_per_tok: int = 2
