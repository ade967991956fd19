"""LFM2 and its mixture of experts. Most layers are a short convolution, and the rest are attention."""

from dataclasses import replace
from types import MappingProxyType
from typing import Literal

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveFloat, PositiveInt

from modules.models.families.mistral import NUMBERED_PROJECTIONS
from modules.models.family import Family
from modules.models.layers.recurrent import ShortConvolution
from modules.models.spec import FeedForward, LayerSpec


class _Lfm(Family):
    inert_keys = (
        *("block_dim", "block_mlp_init_scale", "block_norm_eps", "block_out_init_scale", "block_use_swiglu"),
        *("block_use_xavier_init", "conv_dim", "conv_dim_out", "conv_use_xavier_init", "num_heads", "use_pos_enc"),
    )
    renames = (
        ("model.norm.", "model.embedding_norm."),
        ("input_layernorm", "operator_norm"),
        ("post_attention_layernorm", "ffn_norm"),
        *((f"{role}_norm", f"{role}_layernorm") for role in [".q", ".k"]),
        (".o_proj", ".out_proj"),
        (".mlp.", ".feed_forward."),
        ("gate.e_score_correction_bias", "expert_bias"),
        *NUMBERED_PROJECTIONS,
    )
    gguf_keys = MappingProxyType({"shortconv.l_cache": "conv_L_cache"})
    gguf_tensors = MappingProxyType({f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")})

    num_key_value_heads: PositiveInt | None = 8
    rope_theta: PositiveFloat = 1e6
    rms_norm_eps: float = Field(1e-5, validation_alias=AliasChoices("norm_eps", "rms_norm_eps"))
    tie_word_embeddings: bool = Field(True, validation_alias=AliasChoices("tie_embedding", "tie_word_embeddings"))
    layer_types: list[Literal["full_attention", "conv"]] | None = None  # type: ignore[assignment]
    full_attn_idxs: list[int] | None = None  # This is the older form of `layer_types`.
    conv_L_cache: PositiveInt = 3  # noqa: N815
    conv_bias: Literal[False] = False

    def layer(self, index: int) -> LayerSpec:
        if self._has_attention(index):
            return LayerSpec(replace(self.attention(index), qk_norm=True), self.feed_forward(index))
        return LayerSpec(ShortConvolution(self.hidden_size, self.conv_L_cache), self.feed_forward(index))

    def _has_attention(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index] != "conv"
        return bool(self.kv_heads(index)) and (self.full_attn_idxs is None or index in self.full_attn_idxs)


class Lfm2(_Lfm):
    model_type = architecture = "lfm2"
    gguf_keys = MappingProxyType({**_Lfm.gguf_keys, "attention.sliding_window": "gguf_window"})

    intermediate_size: PositiveInt = Field(12_288, validation_alias=AliasChoices("block_ff_dim", "intermediate_size"))
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: PositiveFloat | None = 1.0
    block_multiple_of: PositiveInt = 256
    gguf_window: Literal[0] = 0  # llama.cpp reads a window, which only LFM2's audio decoders have.

    def mlp_size(self, index: int) -> int:
        if self.is_gguf or not self.block_auto_adjust_ff_dim:
            return super().mlp_size(index)
        size, multiple = 2 * self.intermediate_size // 3, self.block_multiple_of
        if self.block_ffn_dim_multiplier is None:
            return size
        return -(-int(self.block_ffn_dim_multiplier * size) // multiple) * multiple


class Lfm2Moe(_Lfm):
    model_type, architecture = "lfm2_moe", "lfm2moe"
    gguf_keys = MappingProxyType(
        {**_Lfm.gguf_keys, "leading_dense_block_count": "num_dense_layers", "expert_gating_func": "gating_function"}
    )

    num_dense_layers: NonNegativeInt = 2
    num_local_experts: PositiveInt | None = Field(32, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: int = 4
    moe_intermediate_size: PositiveInt | None = 1792
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    gating_function: Literal[2] = 2  # This is GGUF's number for the sigmoid.

    def feed_forward(self, index: int) -> FeedForward:
        if index < self.num_dense_layers:
            return self.mlp(self.mlp_size(index))
        experts = replace(self.experts(), uses_sigmoid=True, choice_bias=self.use_expert_bias)
        return replace(experts, normalises_shares=self.norm_topk_prob, share_scale=self.routed_scaling_factor)
