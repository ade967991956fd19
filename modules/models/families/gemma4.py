"""Gemma 4. Its layers without a window have larger heads, of which RoPE turns only a part.

The small models give each layer an embedding of its own, and their later layers read earlier ones' keys and values.
The model with experts keeps its MLP as a shared expert.
"""

from dataclasses import replace
from types import MappingProxyType
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

from modules.models.family import Family, LayerTypes
from modules.models.gguf.header import Unsupported
from modules.models.layers import feed_forward
from modules.models.layers.attention import Attention, Rope
from modules.models.layers.feed_forward import LayerEmbedding, Mlp
from modules.models.spec import LAYER_SCALE, FeedForward, LayerSpec, ModelSpec, Naming

_RENAMES = (
    ("mlp.gate.", "router.proj."),
    ("mlp.experts.", "experts."),
    ("experts.down_proj.scale", "router.per_expert_scale"),
)
# The first checkpoints have keys and values for the layers that read another's.
_SPARE = r"\.self_attn\.([kv]_proj|k_norm)\.weight$|embed_(vision|audio)\.|vision_embedder\."


class _LayerKeys(BaseModel):
    model_config = ConfigDict(extra="forbid")

    head_dim: PositiveInt
    num_key_value_heads: PositiveInt | None = None


class Gemma4(Family):
    model_type, architecture = "gemma4_text", "gemma4"
    multimodal_types = ("gemma4",)
    inert_keys = ("vocab_size_per_layer_input",)
    gguf_window_pattern = 6
    gguf_keys = MappingProxyType(
        {
            "attention.key_length_swa": "gguf_sliding_head_size",
            "attention.value_length_swa": None,
            "rope.dimension_count_swa": "gguf_sliding_rope_size",
            "attention.shared_kv_layers": "num_kv_shared_layers",
            "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        }
    )
    gguf_tensors = MappingProxyType(
        {
            "ffn_norm": "pre_feedforward_layernorm",
            "ffn_gate_inp.scale": feed_forward.ROUTER_NORM,
            "pre_ffw_norm_2.weight": feed_forward.ROUTED_NORM,
            "post_ffw_norm_1.weight": feed_forward.SHARED_POST_NORM,
            "post_ffw_norm_2.weight": feed_forward.ROUTED_POST_NORM,
            "inp_gate": "per_layer_input_gate",
            "proj": "per_layer_projection",
            "post_norm": "post_per_layer_input_norm",
            "layer_output_scale.weight": LAYER_SCALE,
        }
    )

    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[int, _LayerKeys] | None = None  # This is the newer form of the two above.
    tie_word_embeddings: bool = True
    hidden_activation: str = "gelu_pytorch_tanh"
    attention_bias: bool = False
    attention_k_eq_v: bool = False
    sliding_window: PositiveInt | None = 512
    layer_types: LayerTypes = None
    final_logit_softcapping: PositiveFloat | None = None
    use_bidirectional_attention: Literal["vision"] | None = None
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: NonNegativeInt | None = 256
    enable_moe_block: bool = False
    num_local_experts: NonNegativeInt | None = Field(
        None, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: int | None = Field(  # type: ignore[assignment]
        None, validation_alias=AliasChoices("top_k_experts", "num_experts_per_tok")
    )
    moe_intermediate_size: PositiveInt | None = Field(
        None, validation_alias=AliasChoices("moe_intermediate_size", "expert_intermediate_size")
    )
    rope_local_base_freq: PositiveFloat | None = 1e4
    rope_parameters: dict[str, Any] | None = {  # noqa: RUF012
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    }
    gguf_sliding_head_size: PositiveInt | None = None
    gguf_sliding_rope_size: PositiveInt | None = None

    def spec(self) -> ModelSpec:
        naming = Naming(_RENAMES, _SPARE)
        return replace(super().spec(), embedding_scale=self.hidden_size**0.5, scales_images=False, naming=naming)

    def has_window(self, index: int) -> bool:
        return (index + 1) % 6 != 0 and index != self.num_hidden_layers - 1

    def head_size(self, slides: bool = False) -> int:
        if slides or self.is_gguf:
            return (slides and self.gguf_sliding_head_size) or super().head_size()
        return self._global_keys().head_dim

    def kv_heads(self, index: int) -> int:
        is_global = not (self.is_gguf or self.slides(index))
        return (is_global and self._global_keys().num_key_value_heads) or super().kv_heads(index)

    def _global_keys(self) -> _LayerKeys:
        if self.per_layer_config is None:
            heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            return _LayerKeys(head_dim=self.global_head_dim, num_key_value_heads=heads)
        first = next(iter(self.per_layer_config.values()), _LayerKeys(head_dim=super().head_size()))
        if any(keys != first for keys in self.per_layer_config.values()):
            raise Unsupported("heads of more than two sizes")
        return first

    def rope(self, slides: bool) -> Rope | None:
        if slides and self.gguf_sliding_rope_size not in (None, self.head_size(slides)):
            raise Unsupported("RoPE on a part of each head")
        return replace(self.ropes[-1], size=self.head_size(slides)) if slides else super().rope(slides)

    def attention(self, index: int) -> Attention:
        slides, source = self.slides(index), self._kv_source(index)
        lacks_values = self.attention_k_eq_v and not slides
        if self.is_gguf:
            lacks_values = not any(self.gguf_has(index, f"self_attn.{each}_proj.weight") for each in ("v", "qkv"))
        attention = replace(super().attention(index), scale=1.0, qk_norm=True, value_norm=True, kv_source=source)
        return replace(attention, values_are_keys=lacks_values, sees_whole_images=slides)

    def _kv_source(self, index: int) -> int | None:
        """A sharing layer reads the last layer of its own kind that has keys and values."""
        if index < (first_shared := self.num_hidden_layers - self.num_kv_shared_layers):
            return None
        alike = [each for each in range(first_shared) if self.slides(each) == self.slides(index)]
        if not alike or self.kv_heads(alike[-1]) != self.kv_heads(index):
            raise ValueError("a layer has no keys and values to share")
        return alike[-1]

    def mlp(self, size: int, name: str = "mlp") -> Mlp:
        return Mlp(size, self.hidden_activation, name=name)

    def feed_forward(self, index: int) -> FeedForward:
        is_double = self.use_double_wide_mlp and self._kv_source(index) is not None
        mlp = self.mlp(self.mlp_size(index) * (1 + is_double))
        if not (self.enable_moe_block or self.gguf_has(index, "mlp.gate.weight")):
            return mlp
        expert = self.mlp(self.moe_intermediate_size or 0, "mlp.experts")
        count, per_token = self.num_local_experts or 0, self.num_experts_per_tok or 0
        return feed_forward.Experts(expert, count, per_token, shared=mlp, has_own_norms=True)

    def layer(self, index: int) -> LayerSpec:
        size = self.hidden_size_per_layer_input
        return LayerSpec(
            self.attention(index),
            self.feed_forward(index),
            has_post_norms=True,
            embedding=LayerEmbedding(size, self.hidden_activation) if size else None,
            has_scale=not self.is_gguf or self.gguf_has(index, LAYER_SCALE),
        )


class Gemma4Unified(Gemma4):
    """The 12B has a name of its own, because it takes images without an encoder."""

    model_type, architecture = "gemma4_unified_text", ""
    multimodal_types = ("gemma4_unified",)

    sliding_window: PositiveInt | None = 1024
    hidden_size_per_layer_input: Literal[0] | None = 0
    enable_moe_block: Literal[False] = False
