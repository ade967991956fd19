"""Mistral, in which every layer may have a sliding window, and Mixtral, its mixture of experts."""

from pydantic import PositiveFloat, PositiveInt

from modules.models.family import Family


class Mistral(Family):
    model_type = "mistral"

    num_key_value_heads: PositiveInt | None = 8
    sliding_window: PositiveInt | None = 4096


class Mixtral(Mistral):
    model_type = "mixtral"

    rope_theta: PositiveFloat = 1e6
    rms_norm_eps: float = 1e-5
    sliding_window: PositiveInt | None = None
    num_local_experts: PositiveInt | None = 8
    num_experts_per_tok: int = 2
