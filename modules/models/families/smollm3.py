"""SmolLM3, in which every fourth layer has no RoPE."""

from dataclasses import replace
from types import MappingProxyType

from pydantic import PositiveFloat, PositiveInt

from modules.models.family import Family, LayerTypes
from modules.models.layers.attention import Attention


class SmolLm3(Family):
    model_type = architecture = "smollm3"
    inert_keys = ("max_window_layers",)
    gguf_permutes_heads = True
    gguf_keys = MappingProxyType({"attention.rope_pattern": "no_rope_layers"})

    num_key_value_heads: PositiveInt | None = 4
    rope_theta: PositiveFloat = 2e6
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = None
    layer_types: LayerTypes = None
    no_rope_layers: list[bool] | None = None  # Despite its name, it is true for the layers that have RoPE.
    no_rope_layer_interval: PositiveInt = 4

    def _has_rope(self, index: int) -> bool:
        if not self.no_rope_layers:
            return (index + 1) % self.no_rope_layer_interval != 0
        if index >= len(self.no_rope_layers):
            raise ValueError("no_rope_layers is too short")
        return self.no_rope_layers[index]

    def has_window(self, index: int) -> bool:
        return not self._has_rope(index)

    def attention(self, index: int) -> Attention:
        attention = super().attention(index)
        return attention if self._has_rope(index) else replace(attention, rope=None)
