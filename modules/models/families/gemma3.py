"""Gemma 3, which has a window in five layers of six, another RoPE in those, and norms for queries and keys."""

from dataclasses import replace

from pydantic import PositiveFloat, PositiveInt

from modules.models.families.gemma2 import Gemma
from modules.models.layers.attention import Attention


class Gemma3(Gemma):
    model_type, architecture = "gemma3_text", "gemma3"
    multimodal_types = ("gemma3",)
    gguf_window_pattern, layers_of_27b = 6, 62

    vocab_size: PositiveInt = 262_208
    max_position_embeddings: PositiveInt = 131_072
    rope_theta: PositiveFloat = 1e6
    rope_local_base_freq: PositiveFloat | None = 1e4
    sliding_window_pattern: PositiveInt = 6

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), qk_norm=True)
