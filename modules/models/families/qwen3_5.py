"""Qwen3.5 and 3.6. Three layers in four are a gated delta net, and the fourth is gated attention."""

from dataclasses import replace
from types import MappingProxyType
from typing import Literal

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from modules.models.family import Family
from modules.models.layers.feed_forward import Experts
from modules.models.layers.recurrent import GatedDeltaNet
from modules.models.spec import LayerSpec, ModelSpec


class Qwen35(Family):
    model_type, architecture = "qwen3_5_text", "qwen35"
    multimodal_types = ("qwen3_5",)
    rotates_part = True
    gguf_keys = MappingProxyType(
        {
            "full_attention_interval": "full_attention_interval",
            "attention.recurrent_layers": "recurrent_layers",
            "rope.dimension_sections": "mrope_section",
            "ssm.conv_kernel": "linear_conv_kernel_dim",
            "ssm.state_size": "linear_key_head_dim",
            "ssm.group_count": "linear_num_key_heads",
            "ssm.time_step_rank": "linear_num_value_heads",
            "ssm.inner_size": "linear_value_dim",
        }
    )
    gguf_tensors = MappingProxyType(
        {
            "attn_gate": "linear_attn.in_proj_z",
            "attn_qkv_gate": "linear_attn.in_proj_qkv_z",
            "ssm_beta": "linear_attn.in_proj_b",
            "ssm_alpha": "linear_attn.in_proj_a",
            "ssm_beta_alpha": "linear_attn.in_proj_b_a",
            "ssm_conv1d": "linear_attn.conv1d",
            "ssm_a": "linear_attn.A_log",
            "ssm_dt.bias": "linear_attn.dt_bias",
            "ssm_norm": "linear_attn.norm",
            "ssm_out": "linear_attn.out_proj",
            "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        }
    )

    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    partial_rotary_factor: float | None = 0.25
    mrope_section: tuple[NonNegativeInt, ...] = (11, 11, 10)
    attention_bias: bool = False
    attn_output_gate: Literal[True] = True
    mlp_only_layers: tuple[()] | None = None
    full_attention_interval: PositiveInt = 4
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None  # type: ignore[assignment]
    recurrent_layers: tuple[bool, ...] = ()  # A GGUF file has this in place of `layer_types`.
    linear_conv_kernel_dim: PositiveInt = 4
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_value_dim: PositiveInt | None = None  # A GGUF file gives the size of all value heads together.

    def spec(self) -> ModelSpec:
        return replace(super().spec(), norm_offset=float(not self.is_gguf))  # The converter has added the 1.

    def layer(self, index: int) -> LayerSpec:
        listed = self.recurrent_layers or [kind == "linear_attention" for kind in self.layer_types or ()]
        if listed[index] if index < len(listed) else (index + 1) % self.full_attention_interval:
            return LayerSpec(self._delta_net(), self.feed_forward(index))
        attention = self.attention(index)
        rope = attention.rope and replace(attention.rope, mrope_sections=self.mrope_section[:3])
        return LayerSpec(replace(attention, rope=rope, qk_norm=True, has_output_gate=True), self.feed_forward(index))

    def _delta_net(self) -> GatedDeltaNet:
        keys, values = self.linear_num_key_heads, self.linear_num_value_heads
        value_size = self.linear_value_dim // values if self.linear_value_dim else self.linear_value_head_dim
        if values % keys or not value_size or self.hidden_act != "silu":
            raise ValueError("its linear attention's heads do not fit together")
        return GatedDeltaNet(
            keys, values, self.linear_key_head_dim, value_size, self.linear_conv_kernel_dim, self.is_gguf
        )


class Qwen35Moe(Qwen35):
    """Each token also goes through a shared expert, which has a gate."""

    model_type, architecture = "qwen3_5_moe_text", "qwen35moe"
    multimodal_types = ("qwen3_5_moe",)

    intermediate_size: PositiveInt = 1  # No layer has a plain MLP.
    num_key_value_heads: PositiveInt | None = 2
    num_local_experts: PositiveInt | None = Field(
        256, validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    num_experts_per_tok: int = 8
    moe_intermediate_size: PositiveInt | None = 512
    shared_expert_intermediate_size: PositiveInt = 512

    def experts(self) -> Experts:
        return replace(super().experts(), shared_has_gate=True)
