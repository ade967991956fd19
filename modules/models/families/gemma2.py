"""Gemma 2, which norms each part's result too, caps its scores and logits, and has a window in every other layer."""

from dataclasses import replace
from types import MappingProxyType
from typing import ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt

from modules.models.family import Family, LayerTypes
from modules.models.layers.feed_forward import Mlp
from modules.models.spec import LayerSpec, ModelSpec


class Gemma(Family):
    """What Gemma 2 and 3 share."""

    layers_of_27b: ClassVar[int]
    gguf_tensors = MappingProxyType({"ffn_norm": "pre_feedforward_layernorm"})

    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    tie_word_embeddings: bool = True
    hidden_activation: str | None = "gelu_pytorch_tanh"
    query_pre_attn_scalar: PositiveFloat = 256
    attention_bias: bool = False
    sliding_window: PositiveInt | None = 4096
    sliding_window_pattern: PositiveInt
    layer_types: LayerTypes = None
    final_logit_softcapping: PositiveFloat | None = None
    use_bidirectional_attention: Literal[False] | None = None

    def spec(self) -> ModelSpec:
        offset = float(not self.is_gguf)  # The converter has added the 1.
        return replace(super().spec(), embedding_scale=self.hidden_size**0.5, scales_images=False, norm_offset=offset)

    def has_window(self, index: int) -> bool:
        return (index + 1) % self.sliding_window_pattern != 0

    def layer(self, index: int) -> LayerSpec:
        scalar = self.query_pre_attn_scalar
        if self.is_gguf:  # The file does not say that the 27B scales its scores otherwise.
            is_27b = self.num_hidden_layers == self.layers_of_27b
            scalar = self.hidden_size // self.num_attention_heads if is_27b else self.head_size()
        attention = replace(self.attention(index), scale=self.attention_multiplier or scalar**-0.5)
        return LayerSpec(attention, self.feed_forward(index), has_post_norms=True)

    def mlp(self, size: int, name: str = "mlp") -> Mlp:
        return replace(super().mlp(size, name), activation=self.hidden_activation or self.hidden_act)


class Gemma2(Gemma):
    model_type = architecture = "gemma2"
    gguf_window_pattern, layers_of_27b = 2, 46

    sliding_window_pattern: PositiveInt = 2
    attn_logit_softcapping: PositiveFloat | None = 50
    final_logit_softcapping: PositiveFloat | None = 30
