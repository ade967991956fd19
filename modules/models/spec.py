"""A model as data: a list of layers, each with a mixer and a feed-forward part.

The web process reads it too, so nothing here needs torch or transformers. Tensors have the names that transformers
gives them, and each part lists its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from modules.models.model_files import Shape

EMBEDDINGS, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head"


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding."""

    theta: float
    size: int  # RoPE rotates this many of a head's first dimensions.
    scaling: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1.0
    original_context: int = 0
    # A pair of dimensions keeps its speed if it turns at least `fast_turns` times within the original context, and is
    # slowed by the whole factor if it turns at most `slow_turns` times.
    fast_turns: float = 0.0
    slow_turns: float = 0.0
    rounds_ramp: bool = True  # YaRN's ramp begins and ends at whole dimensions.
    amplitude: float = 1.0
    divisors: tuple[float, ...] = ()  # Each pair of dimensions is slowed by its own divisor.
    long_divisors: tuple[float, ...] = ()  # LongRoPE takes these for a context beyond the original.
    pairs_neighbours: bool = False  # Dimension 2i pairs with 2i + 1. Otherwise the first half pairs with the second.
    # With interleaved M-RoPE, this many pairs follow an image token's time, its row and its column.
    mrope_sections: tuple[int, ...] = ()

    def fits(self, head_size: int) -> bool:
        pairs, odd = divmod(self.size, 2)
        return 0 < self.size <= head_size and not odd and {len(self.divisors), len(self.long_divisors)} <= {0, pairs}


class Linear(NamedTuple):
    name: str  # Its tensors are this name's `.weight` and `.bias`.
    outputs: int
    inputs: int
    has_bias: bool = False
    is_sensitive: bool = False  # A small matrix with a large effect, such as a router, is never rounded to int8.


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention. It caches a key and a value for each token, or only for those in its window."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None
    window: int | None = None
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    score_cap: float | None = None  # Scores go through a tanh of this height.
    has_output_gate: bool = False  # Each head's query is followed by a gate for that head's result.

    def linears(self, hidden: int) -> list[Linear]:
        """Returns the linear maps, with the input projections first and the output projection last."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return [
            Linear("self_attn.q_proj", queries * (1 + self.has_output_gate), hidden, self.qkv_bias),
            Linear("self_attn.k_proj", keys, hidden, self.qkv_bias),
            Linear("self_attn.v_proj", keys, hidden, self.qkv_bias),
            Linear("self_attn.o_proj", hidden, queries, self.output_bias),
        ]

    def other_tensors(self) -> dict[str, Shape]:
        return {f"self_attn.{role}_norm.weight": (self.head_size,) for role in "qk" if self.qk_norm}


@dataclass(frozen=True)
class GatedDeltaNet:
    """Linear attention with the gated delta rule (arXiv 2412.06464). It caches one recurrent state for a sequence."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_size: int
    # llama.cpp's converter stores -exp(A_log) in place of A_log. It also reorders the value heads, so that value head h
    # belongs to key head h % key_heads, where transformers puts each key head's value heads next to each other.
    is_converted: bool = False

    @property
    def channels(self) -> int:
        """The convolution covers the queries, the keys and the values."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def state_floats(self) -> int:
        return (self.conv_size - 1) * self.channels + self.value_heads * self.key_size * self.value_size

    def linears(self, hidden: int) -> list[Linear]:
        values = self.value_heads * self.value_size
        return [
            Linear("linear_attn.in_proj_qkv", self.channels, hidden),
            Linear("linear_attn.in_proj_z", values, hidden),
            Linear("linear_attn.in_proj_b", self.value_heads, hidden, is_sensitive=True),
            Linear("linear_attn.in_proj_a", self.value_heads, hidden, is_sensitive=True),
            Linear("linear_attn.out_proj", hidden, values),
        ]

    def other_tensors(self) -> dict[str, Shape]:
        return {
            "linear_attn.conv1d.weight": (self.channels, self.conv_size),
            "linear_attn.A_log": (self.value_heads,),
            "linear_attn.dt_bias": (self.value_heads,),
            "linear_attn.norm.weight": (self.value_size,),
        }


@dataclass(frozen=True)
class FeedForward:
    """A gated MLP, or a mixture of experts of which each is one."""

    size: int
    activation: str
    has_bias: bool = False
    experts: int = 0
    experts_per_token: int = 0
    normalises_shares: bool = True  # The shares of a token's chosen experts add up to 1.

    @property
    def has_usual_activation(self) -> bool:
        """Whether the activation is one of the two that Tiller's kernels have."""
        return self.activation in ("silu", "gelu_pytorch_tanh")

    def linears(self, hidden: int) -> list[Linear]:
        """A mixture's router comes first. Then come the gate, up and down of each MLP."""
        linears = [Linear("mlp.gate", self.experts, hidden, is_sensitive=True)] if self.experts else []
        for mlp in [f"mlp.experts.{expert}" for expert in range(self.experts)] or ["mlp"]:
            linears += [Linear(f"{mlp}.{role}_proj", self.size, hidden, self.has_bias) for role in ("gate", "up")]
            linears.append(Linear(f"{mlp}.down_proj", hidden, self.size, self.has_bias))
        return linears


@dataclass(frozen=True)
class LayerSpec:
    """Each of its two parts reads the residual stream through an RMS norm, and adds its result to that stream."""

    mixer: Attention | GatedDeltaNet
    feed_forward: FeedForward
    has_post_norms: bool = False  # Each part's result is normed too, before it is added.

    @property
    def norms(self) -> tuple[str, str]:
        second = "pre_feedforward_layernorm" if self.has_post_norms else "post_attention_layernorm"
        return "input_layernorm.weight", f"{second}.weight"

    @property
    def post_norms(self) -> tuple[str, ...]:
        return ("post_attention_layernorm.weight", "post_feedforward_layernorm.weight") * self.has_post_norms


@dataclass(frozen=True)
class ModelSpec:
    vocabulary_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm_epsilon: float
    tied_embeddings: bool = False
    embedding_scale: float = 1.0
    scales_images: bool = True  # An image's features are multiplied by `embedding_scale` too.
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    logit_cap: float | None = None
    norm_offset: float = 0.0  # Gemma and Qwen3.5 store each norm's weight less 1.
    unread: tuple[str, ...] = ()  # The family does not read these keys of the model's files, and they may matter.

    @property
    def attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def ropes(self) -> list[Rope]:
        """The distinct RoPEs that the layers use."""
        return list(dict.fromkeys(each.rope for each in self.attentions if each.rope))

    @property
    def rope_tables(self) -> list[int]:
        """For each layer, its place in `ropes`, or -1 if it has none."""
        ropes = [layer.mixer.rope if isinstance(layer.mixer, Attention) else None for layer in self.layers]
        return [self.ropes.index(rope) if rope else -1 for rope in ropes]

    def shapes(self) -> dict[str, Shape]:
        """Every tensor that the model needs."""
        return dict(self._tensors())

    def _tensors(self) -> Iterator[tuple[str, Shape]]:
        hidden = self.hidden_size
        yield from ((name, (self.vocabulary_size, hidden)) for name in (EMBEDDINGS, f"{HEAD}.weight"))
        yield FINAL_NORM, (hidden,)
        for index, layer in enumerate(self.layers):
            own: dict[str, Shape] = {}
            for linear in (*layer.mixer.linears(hidden), *layer.feed_forward.linears(hidden)):
                own[f"{linear.name}.weight"] = (linear.outputs, linear.inputs)
                own |= {f"{linear.name}.bias": (linear.outputs,)} if linear.has_bias else {}
            own |= dict.fromkeys((*layer.norms, *layer.post_norms), (hidden,)) | layer.mixer.other_tensors()
            yield from ((in_layer(index, name), shape) for name, shape in own.items())


def in_layer(index: int, name: str) -> str:
    return f"model.layers.{index}.{name}"
