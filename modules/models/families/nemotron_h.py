"""Nemotron-H and Nemotron 3. Each layer is only one of Mamba-2, attention without RoPE, an MLP and experts."""

from dataclasses import replace
from types import MappingProxyType
from typing import Any, Literal

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt, model_validator

from modules.models.families.mamba import MambaHybrid
from modules.models.layers.feed_forward import Experts, Mlp
from modules.models.spec import LayerSpec

_LETTERS = MappingProxyType(
    {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
)


class NemotronH(MambaHybrid):
    model_type = architecture = "nemotron_h"
    inert_keys = (
        *("chunk_size", "expand", "mamba_ssm_cache_dtype", "moe_shared_expert_overlap", "n_shared_experts", "norm_eps"),
        *("num_logits_to_keep", "num_nextn_predict_layers", "rescale_prenorm_residual", "residual_in_fp32"),
        *("time_step_floor", "time_step_max", "time_step_min", "time_step_rank", "use_mamba_kernels"),
    )
    renames = (
        *((f".{part}.", ".mixer.") for part in ("mamba", "self_attn", "mlp")),
        ("shared_expert", "shared_experts"),
        ("input_layernorm", "norm"),
        ("embed_tokens", "embeddings"),
        ("model.norm.", "model.norm_f."),
        ("model.", "backbone."),
    )
    gguf_keys = MappingProxyType(
        {
            **MambaHybrid.gguf_keys,
            "expert_shared_count": None,
            "expert_weights_norm": "norm_topk_prob",
            "expert_weights_scale": "routed_scaling_factor",
        }
    )

    hybrid_override_pattern: str = Field("", pattern=r"^[M*E-]*$")  # a letter for each layer
    layers_block_type: list[str] | None = None  # This is the newer form of the pattern.
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 128
    rms_norm_eps: float = Field(1e-5, validation_alias=AliasChoices("layer_norm_epsilon", "rms_norm_eps"))
    attention_bias: bool = False
    mlp_bias: bool = False
    use_bias: Literal[False] = False
    mlp_hidden_act: str = "relu2"
    mamba_hidden_act: Literal["silu"] = "silu"
    mamba_head_dim: PositiveInt = 64
    num_local_experts: NonNegativeInt | None = Field(
        8, validation_alias=AliasChoices("n_routed_experts", "num_local_experts")
    )
    num_experts_per_tok: int = 2
    moe_intermediate_size: PositiveInt | None = 7688
    shared_expert_intermediate_size: NonNegativeInt = Field(
        7688, validation_alias=AliasChoices("moe_shared_expert_intermediate_size", "shared_expert_intermediate_size")
    )
    moe_latent_size: Literal[None] = None
    n_group: Literal[1] = 1
    topk_group: Literal[1] = 1
    norm_topk_prob: bool | None = None  # transformers' default is true, and llama.cpp's is false.
    routed_scaling_factor: float = 1.0

    @model_validator(mode="before")
    @classmethod
    def _count_layers(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A config.json's list or pattern of layers outweighs its `num_hidden_layers`, which it may lack."""
        listed = "".join(_LETTERS.get(str(kind), "?") for kind in given.get("layers_block_type") or ())
        pattern = listed or str(given.get("hybrid_override_pattern") or "ME*-")
        own = {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        return given if given.get("is_gguf") else given | own

    def rope(self, slides: bool) -> None:
        return None

    def layer(self, index: int) -> LayerSpec:
        if (letter := self._letter(index)) == "M":
            return LayerSpec(self.mamba(index, self.mamba_n_heads * self.mamba_head_dim), None)
        if letter == "*":
            return LayerSpec(self.attention(index), None)
        return LayerSpec(None, self.experts() if letter == "E" else self.mlp(self.mlp_size(index)))

    def _letter(self, index: int) -> str:
        if not self.is_gguf:
            return self.hybrid_override_pattern[index]
        if self.mlp_size(index):
            return "E" if self.num_local_experts else "-"
        return "*" if self.kv_heads(index) else "M"

    def mlp(self, size: int, name: str = "mlp") -> Mlp:
        return Mlp(size, self.mlp_hidden_act, self.mlp_bias and name != "mlp.experts", is_gated=False, name=name)

    def experts(self) -> Experts:
        normalises = not self.is_gguf if self.norm_topk_prob is None else self.norm_topk_prob
        experts = replace(super().experts(), uses_sigmoid=True, choice_bias=True)
        return replace(experts, normalises_shares=normalises, share_scale=self.routed_scaling_factor or 1)


class NemotronHMoe(NemotronH):
    """Only GGUF files have another name for the models with experts."""

    model_type, architecture = "", "nemotron_h_moe"
