"""Phi-3 and Phi-4. A layer's queries, keys and values lie in one tensor, and its gate and up in another."""

from types import MappingProxyType

from pydantic import PositiveInt

from modules.models.family import Family


class Phi3(Family):
    model_type = architecture = "phi3"
    rotates_part = True
    gguf_window_pattern = 0
    gguf_tensors = MappingProxyType({"ffn_up": "mlp.gate_up_proj"})

    rms_norm_eps: float = 1e-5
    original_max_position_embeddings: PositiveInt | None = 4096
    sliding_window: PositiveInt | None = None
