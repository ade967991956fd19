"""Qwen2 and 2.5, whose queries, keys and values have biases."""

from dataclasses import replace

from pydantic import PositiveInt

from modules.models.family import Family, LayerTypes
from modules.models.layers.attention import Attention


class QwenWindows(Family):
    """If windows are turned on, the later layers have them."""

    num_key_value_heads: PositiveInt | None = 32
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: int = 28
    layer_types: LayerTypes = None

    def has_window(self, index: int) -> bool:
        return index >= self.max_window_layers


class Qwen2(QwenWindows):
    model_type = architecture = "qwen2"

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), qkv_bias=self.qkv_bias is not False)
