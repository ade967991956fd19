"""GLM-4.7-Flash, which has latent attention and a sigmoid router. In GGUF files it goes by DeepSeek's name."""

from dataclasses import replace
from types import MappingProxyType
from typing import Literal

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from modules.models.family import Family
from modules.models.gguf.header import Unsupported
from modules.models.layers.attention import LatentAttention
from modules.models.layers.feed_forward import CHOICE_BIAS
from modules.models.spec import FeedForward, LayerSpec, ModelSpec, Naming

_SIGMOID = 2  # GGUF's number for this gating function
_VOCABULARY = 154_880


class Glm4MoeLite(Family):
    model_type, architecture = "glm4_moe_lite", "deepseek2"
    inert_keys = ("num_nextn_predict_layers", "qk_head_dim", "topk_method")
    gguf_keys = MappingProxyType(
        {
            **dict.fromkeys(("attention.key_length", "attention.value_length")),
            "attention.q_lora_rank": "q_lora_rank",
            "attention.kv_lora_rank": "kv_lora_rank",
            "attention.key_length_mla": "gguf_query_size",
            "attention.value_length_mla": "v_head_dim",
            "leading_dense_block_count": "first_k_dense_replace",
            "expert_shared_count": "n_shared_experts",
            "expert_gating_func": "gating_function",
            "expert_weights_norm": "norm_topk_prob",
            "expert_weights_scale": "routed_scaling_factor",
        }
    )
    gguf_tensors = MappingProxyType(
        {
            **{f"attn_{role}": f"self_attn.{role}_proj" for role in ("q_a", "q_b", "k_b", "v_b")},
            **{f"attn_{role}_norm": f"self_attn.{role}_layernorm" for role in ("q_a", "kv_a")},
            "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        }
    )

    rms_norm_eps: float = 1e-5
    attention_bias: Literal[False] = False
    q_lora_rank: PositiveInt = 768
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 192
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 256
    rope_interleave: bool = True
    first_k_dense_replace: NonNegativeInt = 0  # transformers ignores this, and reads `mlp_layer_types`.
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    num_local_experts: NonNegativeInt | None = Field(
        64, validation_alias=AliasChoices("n_routed_experts", "num_local_experts")
    )
    num_experts_per_tok: int = 4
    moe_intermediate_size: PositiveInt | None = 1536
    n_shared_experts: NonNegativeInt = 1
    n_group: Literal[1] = 1
    topk_group: Literal[1] = 1
    norm_topk_prob: bool | None = None  # The defaults of these two differ between transformers and llama.cpp.
    routed_scaling_factor: float | None = None
    gguf_query_size: PositiveInt | None = None
    gating_function: Literal[0, 2] = 0

    def spec(self) -> ModelSpec:
        if self.ropes[0].factor != 1 or (self.is_gguf and not self._is_glm_file()):
            raise Unsupported("this kind of latent attention")
        # A checkpoint's layer for multi-token prediction follows the others.
        naming = Naming((("shared_expert", "shared_experts"),), spare=rf"\blayers\.{self.num_hidden_layers}\.")
        return replace(super().spec(), naming=naming)

    def _is_glm_file(self) -> bool:
        """GLM's files name no gating function, so llama.cpp knows them by their sizes."""
        is_known = self.num_hidden_layers in (47, 48) and self.vocab_size == _VOCABULARY
        has_latents = bool(self.gguf_query_size) and self.gguf_has(0, "self_attn.q_a_proj.weight")
        return has_latents and (self.gating_function == _SIGMOID or is_known)

    def head_size(self, slides: bool = False) -> int:
        return self.qk_rope_head_dim

    def layer(self, index: int) -> LayerSpec:
        rope = replace(self.ropes[0], pairs_neighbours=self.rope_interleave)
        plain_size = self.gguf_query_size - rope.size if self.gguf_query_size else self.qk_nope_head_dim
        if plain_size < 1 or not rope.fits(rope.size):
            raise ValueError("its RoPE does not fit its heads")
        attention = LatentAttention(
            heads=self.num_attention_heads,
            query_rank=self.q_lora_rank,
            latent_size=self.kv_lora_rank,
            plain_size=plain_size,
            value_size=self.v_head_dim,
            rope=rope,
            norm_epsilon=self.rms_norm_eps if self.is_gguf else 1e-6,  # transformers gives these norms its default.
        )
        return LayerSpec(attention, self.feed_forward(index))

    def feed_forward(self, index: int) -> FeedForward:
        if self._is_dense(index):
            return self.mlp(self.mlp_size(index))
        experts, is_checkpoint = self.experts(), not self.is_gguf
        shared = self.mlp(self.n_shared_experts * experts.expert.size, "mlp.shared_expert")
        return replace(
            experts,
            shared=shared if shared.size else None,
            uses_sigmoid=True,
            choice_bias=is_checkpoint or self.gguf_has(index, CHOICE_BIAS),
            normalises_shares=is_checkpoint if self.norm_topk_prob is None else self.norm_topk_prob,
            share_scale=self.routed_scaling_factor or (1.8 if is_checkpoint else 1),
        )

    def _is_dense(self, index: int) -> bool:
        if self.is_gguf:
            return index < self.first_k_dense_replace
        return self.mlp_layer_types[index : index + 1] == ["dense"] if self.mlp_layer_types else index == 0
