"""A model as data. The web process reads it too, so nothing here needs torch or transformers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Config = Mapping[str, Any]

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head"
_WITHOUT_ATTENTION = ("linear_attention", "conv", "mamba", "mlp", "moe")


class KvShape(NamedTuple):
    """The keys and values that any model keeps for a token."""

    layers: int
    heads: int
    head_size: int

    @classmethod
    def from_config(cls, config: Config) -> "KvShape":
        """All 0 if it names no attention."""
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


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1.0
    original_context: int = 0
    # A pair of dimensions keeps its speed if it turns this often within the original context, or more;
    fast_turns: float = 0.0
    slow_turns: float = 0.0  # and is slowed by the whole factor if it turns this often, or less
    rounds_ramp: bool = True  # YaRN's ramp begins and ends at whole dimensions
    amplitude: float = 1.0
    rotated_share: float = 1.0  # of a head
    divisors: tuple[float, ...] = ()  # each pair of dimensions is slowed by its own
    long_divisors: tuple[float, ...] = ()  # LongRoPE's, for a context beyond the original

    def rotated_size(self, head_size: int) -> int:
        return int(head_size * self.rotated_share + 1e-6)

    def fits(self, head_size: int) -> bool:
        pairs, odd = divmod(self.rotated_size(head_size), 2)
        return pairs > 0 and not odd and {len(self.divisors), len(self.long_divisors)} <= {0, pairs}


class Linear(NamedTuple):
    name: str  # as transformers has it; the tensors are its `.weight` and `.bias`
    outputs: int
    inputs: int
    has_bias: bool = False
    is_router: bool = False


@dataclass(frozen=True)
class ModelSpec:
    """A decoder of RMS norms, grouped-query attention with RoPE, and a gated MLP or experts that are."""

    vocabulary_size: int
    hidden_size: int
    mlp_size: int  # of one expert, if it has them
    heads: int
    kv: KvShape
    activation: str
    norm_epsilon: float
    ropes: tuple[Rope, ...]  # a second one is for the layers with a window
    uses_rope: tuple[bool, ...]  # by layer, like the next
    windows: tuple[int | None, ...]
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    logit_divisor: float
    experts: int = 0
    experts_per_token: int = 0
    normalises_shares: bool = True  # the chosen experts' shares add up to 1
    norm_offset: float = 0.0  # is added to the norms' stored weights
    has_post_norms: bool = False  # what attention and the MLP add is normed too
    attention_cap: float | None = None  # scores go through a tanh of this height
    logit_cap: float | None = None
    rotates_neighbours: bool = False  # RoPE pairs a head's dimensions 2i and 2i + 1, not its halves
    unread: tuple[str, ...] = ()  # what its description says besides, which may or may not matter

    @property
    def has_plain_gate(self) -> bool:
        """Whether its activation is one of the two that the kernels have."""
        return self.activation in ("silu", "gelu_pytorch_tanh")

    @property
    def rope_tables(self) -> list[int]:
        """Which of `ropes` each layer uses, or -1."""
        layers = zip(self.uses_rope, self.windows, strict=True)
        return [(len(self.ropes) - 1 if window else 0) if uses else -1 for uses, window in layers]

    def linears(self) -> Iterator[Linear]:
        """Each layer's, then the head."""
        hidden, queries, keys = self.hidden_size, self.heads * self.kv.head_size, self.kv.heads * self.kv.head_size
        in_layer = [
            Linear("self_attn.q_proj", queries, hidden, self.qkv_bias),
            Linear("self_attn.k_proj", keys, hidden, self.qkv_bias),
            Linear("self_attn.v_proj", keys, hidden, self.qkv_bias),
            Linear("self_attn.o_proj", hidden, queries, self.output_bias),
            *[Linear("mlp.gate", self.experts, hidden, is_router=True)] * bool(self.experts),
        ]
        for mlp in [f"mlp.experts.{expert}" for expert in range(self.experts)] or ["mlp"]:
            in_layer += [Linear(f"{mlp}.{role}_proj", self.mlp_size, hidden, self.mlp_bias) for role in ("gate", "up")]
            in_layer.append(Linear(f"{mlp}.down_proj", hidden, self.mlp_size, self.mlp_bias))
        for layer in range(self.kv.layers):
            yield from (linear._replace(name=f"model.layers.{layer}.{linear.name}") for linear in in_layer)
        yield Linear(HEAD, self.vocabulary_size, hidden)

    def norms(self) -> list[str]:
        """Each layer's two, then the last."""
        before_mlp = "pre_feedforward_layernorm" if self.has_post_norms else "post_attention_layernorm"
        return [*self._in_each_layer("input_layernorm", before_mlp), "model.norm.weight"]

    def post_norms(self) -> list[str]:
        return self._in_each_layer("post_attention_layernorm", "post_feedforward_layernorm") * self.has_post_norms

    def qk_norms(self) -> list[str]:
        return self._in_each_layer("self_attn.q_norm", "self_attn.k_norm") if self.qk_norm else []

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the model needs."""
        shapes: dict[str, tuple[int, ...]] = {EMBEDDINGS: (self.vocabulary_size, self.hidden_size)}
        for linear in self.linears():
            shapes[f"{linear.name}.weight"] = (linear.outputs, linear.inputs)
            if linear.has_bias:
                shapes[f"{linear.name}.bias"] = (linear.outputs,)
        shapes |= dict.fromkeys(self.norms() + self.post_norms(), (self.hidden_size,))
        return shapes | dict.fromkeys(self.qk_norms(), (self.kv.head_size,))

    def _in_each_layer(self, *modules: str) -> list[str]:
        return [f"model.layers.{layer}.{module}.weight" for layer in range(self.kv.layers) for module in modules]
