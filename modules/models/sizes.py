"""The sizes that any model's files give, whatever its family."""

from collections.abc import Mapping
from typing import Any, NamedTuple

Config = Mapping[str, Any]

_WITHOUT_ATTENTION = ("linear_attention", "conv", "mamba", "mlp", "moe")


class KvShape(NamedTuple):
    """The keys and values that any model keeps for a token."""

    layers: int
    heads: int
    head_size: int

    @classmethod
    def from_config(cls, config: Config) -> "KvShape":
        """Reads the shape from a config.json. All sizes are 0 for a model without attention."""
        config = config.get("text_config") or config

        def first(*names: str) -> int:
            return next((value for name in names if isinstance(value := config.get(name), int) and value > 0), 0)

        layers = first("num_decoder_layers", "decoder_layers", "num_hidden_layers", "n_layer", "num_layers")
        heads = first("decoder_attention_heads", "num_attention_heads", "n_head")
        heads = heads or (first("num_heads") if "d_kv" in config else 0)  # Mamba 2 has heads too, but no attention
        if not heads:
            return cls(0, 0, 0)
        layers -= sum(kind in _WITHOUT_ATTENTION for kind in config.get("layer_types") or ())
        head_size = first("head_dim", "d_kv") or first("hidden_size", "n_embd", "d_model") // heads
        return cls(layers, first("num_key_value_heads") or heads, head_size)

    def token_bytes(self, element_bytes: float) -> int:
        return int(2 * self.layers * self.heads * self.head_size * element_bytes)


def trained_length(config: Config) -> int | None:
    """The longest context that a model is made for. YaRN's may be longer than its config's own figure."""
    config = config.get("text_config") or config
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = rope.get("full_attention") or rope
    length = config.get("max_position_embeddings") or config.get("n_positions")
    kind, original = rope.get("rope_type") or rope.get("type"), rope.get("original_max_position_embeddings")
    return _scaled(length, kind, rope.get("factor"), original)


def gguf_trained_length(metadata: Config) -> int | None:
    keys = ("context_length", "rope.scaling.type", "rope.scaling.factor", "rope.scaling.original_context_length")
    return _scaled(*(metadata.get(f"{metadata.get('general.architecture')}.{key}") for key in keys))


def _scaled(length: Any = None, kind: Any = None, factor: Any = None, original: Any = None) -> int | None:
    if not isinstance(length, int) or length <= 0:
        return None
    return max(length, int((original or length) * factor)) if kind == "yarn" and factor else length
