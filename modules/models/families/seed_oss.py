"""ByteDance's Seed-OSS: Llama, with one switch for the biases of queries, keys and values and one for the output's."""

from dataclasses import replace

from pydantic import PositiveInt

from modules.models.family import Family
from modules.models.layers.attention import Attention


class SeedOss(Family):
    model_type = "seed_oss"
    architecture = "seed_oss"

    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 128
    attention_bias: bool = True
    attention_out_bias: bool = False
    mlp_bias: bool = False

    def attention(self, index: int) -> Attention:
        attention = super().attention(index)  # A GGUF file's tensors have already told which biases there are.
        return attention if self.is_gguf else replace(attention, output_bias=self.attention_out_bias)
