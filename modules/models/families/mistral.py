"""Mistral, in which every layer may have a sliding window; Mixtral, its mixture of experts; and Mistral 3."""

from dataclasses import replace
from types import MappingProxyType
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from modules.models.family import Family
from modules.models.layers.attention import Attention, QueryGrowth

NUMBERED_PROJECTIONS = (("gate_proj", "w1"), (".up_proj", ".w3"), ("down_proj", "w2"))


class Mistral(Family):
    model_type = "mistral"
    multimodal_types = ("mistral3",)

    num_key_value_heads: PositiveInt | None = 8
    sliding_window: PositiveInt | None = 4096


class Mixtral(Mistral):
    model_type = "mixtral"
    renames = ((".mlp.", ".block_sparse_moe."), *NUMBERED_PROJECTIONS)

    rope_theta: PositiveFloat = 1e6
    rms_norm_eps: float = 1e-5
    sliding_window: PositiveInt | None = None
    num_local_experts: PositiveInt | None = 8
    num_experts_per_tok: int = 2


class Ministral3(Mistral):
    """Its queries grow with their position. In GGUF files, Mistral Small 3 goes by this name too."""

    model_type, architecture = "ministral3", "mistral3"
    gguf_permutes_heads = True
    gguf_keys = MappingProxyType({"attention.temperature_scale": "llama_4_scaling_beta"})

    head_dim: PositiveInt | None = 128
    rms_norm_eps: float = 1e-5
    sliding_window: PositiveInt | None = None
    llama_4_scaling_beta: NonNegativeFloat = 0
    rope_parameters: dict[str, Any] | None = {  # noqa: RUF012
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16,
        "original_max_position_embeddings": 16_384,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1,
    }

    def attention(self, index: int) -> Attention:
        growth = QueryGrowth(self.llama_4_scaling_beta, self.ropes[0].original_context)
        return replace(super().attention(index), query_growth=growth if growth.rate else None)
