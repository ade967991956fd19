"""The families of models that a `ModelSpec` can describe. Each row has a test in tests/models/test_families.py."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple


class Family(NamedTuple):
    keys: Mapping[str, Any]  # what its config.json may say besides the usual, or with another default
    qkv_bias: bool = False
    qk_norm: bool = False
    rotates_part: bool = False  # RoPE may leave part of a head alone
    is_gemma: bool = False  # norms are stored less 1, and also follow each block; embeddings are scaled up


_BIASES = {"attention_bias": False, "mlp_bias": False}
_WINDOWS = {"use_sliding_window": False, "sliding_window": None, "layer_types": None}
_QWEN = _WINDOWS | {"sliding_window": 4096, "max_window_layers": 28, "num_key_value_heads": 32}
_SMOLLM3 = {"no_rope_layers": None, "no_rope_layer_interval": 4, "rope_theta": 2e6, "tie_word_embeddings": True}
_GRANITE = {"attention_multiplier": 1, "embedding_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1}
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_MIXTRAL = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8, "sliding_window": None}
_QWEN3_MOE = {
    "use_sliding_window": False,
    "sliding_window": 4096,
    "attention_bias": False,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_local_experts": None,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}
_GEMMA = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "attention_bias": False,
    "sliding_window": 4096,
    "layer_types": None,
    "use_bidirectional_attention": None,
}
_GEMMA2 = {"sliding_window_pattern": 2, "attn_logit_softcapping": 50, "final_logit_softcapping": 30}
_GEMMA3 = {
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window_pattern": 6,
    "final_logit_softcapping": None,
}
_PHI3 = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096, "sliding_window": None}

FAMILIES: Mapping[str, Family] = MappingProxyType(
    {
        "gemma2": Family(_GEMMA | _GEMMA2, is_gemma=True),
        "gemma3_text": Family(_GEMMA | _GEMMA3, qk_norm=True, is_gemma=True),
        "granite": Family(_BIASES | _GRANITE),
        "granitemoe": Family(_GRANITE | _EXPERTS | {"attention_bias": False}),
        "llama": Family(_BIASES),
        "mistral": Family({"sliding_window": 4096, "num_key_value_heads": 8}),
        "mixtral": Family(_MIXTRAL | _EXPERTS),
        "phi3": Family(_PHI3, rotates_part=True),
        "qwen2": Family(_QWEN, qkv_bias=True),
        "qwen3": Family(_QWEN | {"attention_bias": False, "head_dim": 128}, qk_norm=True),
        "qwen3_moe": Family(_QWEN3_MOE, qk_norm=True),
        "smollm3": Family(_BIASES | _WINDOWS | _SMOLLM3 | {"num_key_value_heads": 4}),
    }
)
