"""The families of models that a `ModelSpec` can describe. Each row has a test in tests/test_families.py."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple


class Family(NamedTuple):
    keys: Mapping[str, Any]  # what its config.json may say besides the usual, or with another default
    qkv_bias: bool = False
    qk_norm: bool = False


_BIASES = {"attention_bias": False, "mlp_bias": False}
_WINDOWS = {"use_sliding_window": False, "sliding_window": None, "layer_types": None}
_QWEN = _WINDOWS | {"sliding_window": 4096, "max_window_layers": 28, "num_key_value_heads": 32}
_SMOLLM3 = {"no_rope_layers": None, "no_rope_layer_interval": 4, "rope_theta": 2e6, "tie_word_embeddings": True}

FAMILIES: Mapping[str, Family] = MappingProxyType(
    {
        "granite": Family(
            _BIASES
            | {"attention_multiplier": 1, "embedding_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1}
        ),
        "llama": Family(_BIASES),
        "mistral": Family({"sliding_window": 4096, "num_key_value_heads": 8}),
        "qwen2": Family(_QWEN, qkv_bias=True),
        "qwen3": Family(_QWEN | {"attention_bias": False, "head_dim": 128}, qk_norm=True),
        "smollm3": Family(_BIASES | _WINDOWS | _SMOLLM3 | {"num_key_value_heads": 4}),
    }
)
