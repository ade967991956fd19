"""Granite: Llama with multipliers for embeddings, scores, residuals and logits. Granite 4 H is mostly Mamba-2."""

from types import MappingProxyType
from typing import Literal

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveFloat, PositiveInt

from modules.models.families.mamba import MambaHybrid
from modules.models.family import Family
from modules.models.layers.attention import Rope
from modules.models.spec import LayerSpec

_ATTENTION = ("attention", "full_attention")


class _Multipliers(Family):
    gguf_permutes_heads = True
    renames = (
        ("mlp.gate.", "block_sparse_moe.router."),
        ("mlp.experts.", "block_sparse_moe.experts."),
        ("router.", "router.layer."),
        ("mlp.shared_expert.", "mlp."),
        (".mlp.", ".shared_mlp."),
        ("experts.", ""),
        ("gate_up_proj", "input_linear"),
        ("down_proj", "output_linear"),
    )

    attention_bias: bool = False
    attention_multiplier: float | None = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0


class Granite(_Multipliers):
    model_type = architecture = "granite"
    gguf_keys = MappingProxyType({"rope.scaling.finetuned": "uses_rope"})  # llama.cpp reuses that key as a switch.

    mlp_bias: bool = False
    uses_rope: bool = True

    def rope(self, slides: bool) -> Rope | None:
        return super().rope(slides) if self.uses_rope else None


class GraniteMoe(_Multipliers):
    model_type = architecture = "granitemoe"

    num_local_experts: PositiveInt | None = 8
    num_experts_per_tok: int = 2


class GraniteHybrid(_Multipliers, MambaHybrid):
    model_type, architecture = "granitemoehybrid", "granitehybrid"
    inert_keys = ("init_method", "normalization_function", "mamba_chunk_size", "time_step_min", "time_step_max")
    gguf_keys = MappingProxyType({**MambaHybrid.gguf_keys, **Granite.gguf_keys})

    layer_types: list[Literal["mamba", "linear_attention", "attention", "full_attention"]] | None = None  # type: ignore[assignment]
    position_embedding_type: str | None = None
    uses_rope: bool = True
    num_local_experts: NonNegativeInt | None = 8
    num_experts_per_tok: int = 2
    shared_expert_intermediate_size: NonNegativeInt = Field(
        1024, validation_alias=AliasChoices("shared_intermediate_size", "shared_expert_intermediate_size")
    )
    mamba_n_groups: PositiveInt = 1
    mamba_d_state: PositiveInt = 256
    mamba_expand: PositiveInt = 2
    mamba_d_head: PositiveInt | Literal["auto"] = "auto"  # transformers checks that this follows from the others.

    def rope(self, slides: bool) -> Rope | None:
        has_rope = self.uses_rope if self.is_gguf else self.position_embedding_type == "rope"
        return super().rope(slides) if has_rope else None

    def mlp_size(self, index: int) -> int:
        """A checkpoint without experts has only the shared one."""
        return super().mlp_size(index) if self.is_gguf else self.shared_expert_intermediate_size

    def layer(self, index: int) -> LayerSpec:
        if self.kv_heads(index) if self.is_gguf else self.layer_types and self.layer_types[index] in _ATTENTION:
            return super().layer(index)
        return LayerSpec(self.mamba(index, self.mamba_expand * self.hidden_size), self.feed_forward(index))
