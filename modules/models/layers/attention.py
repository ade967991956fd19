"""The mixers that cache something for every token."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from modules.models.layers.linear import Linear
from modules.models.model_files import Shape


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
    still_pairs: int = 0  # Proportional RoPE leaves this many of the slowest pairs unturned.

    @property
    def turning_pairs(self) -> int:
        return self.size // 2 - self.still_pairs

    def fits(self, head_size: int) -> bool:
        pairs, odd = divmod(self.size, 2)
        return 0 < self.size <= head_size and not odd and {len(self.divisors), len(self.long_divisors)} <= {0, pairs}


class QueryGrowth(NamedTuple):
    """Mistral 3 multiplies a query by `1 + rate * log(1 + position // interval)`."""

    rate: float
    interval: int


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
    has_sinks: bool = False  # Each head has one more score, which takes a share of the softmax and has no value.
    query_growth: QueryGrowth | None = None
    value_norm: bool = False  # Values go through an RMS norm without weights.
    values_are_keys: bool = False  # The keys' projection gives the values too, before the keys' norm and RoPE.
    kv_source: int | None = None  # The layer has no keys or values of its own, and reads those of this earlier layer.
    sees_whole_images: bool = True  # A token of a bidirectional image attends to the image's later tokens too.

    def linears(self, hidden: int) -> list[Linear]:
        """Returns the linear maps, with the input projections first and the output projection last."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        cached = "" if self.kv_source is not None else "k" if self.values_are_keys else "kv"
        return [
            Linear("self_attn.q_proj", queries * (1 + self.has_output_gate), hidden, self.qkv_bias),
            *(Linear(f"self_attn.{role}_proj", keys, hidden, self.qkv_bias) for role in cached),
            Linear("self_attn.o_proj", hidden, queries, self.output_bias),
        ]

    def other_tensors(self, hidden: int) -> dict[str, Shape]:
        normed = "" if not self.qk_norm else "qk" if self.kv_source is None else "q"
        tensors: dict[str, Shape] = {f"self_attn.{role}_norm.weight": (self.head_size,) for role in normed}
        return tensors | ({"self_attn.sinks": (self.heads,)} if self.has_sinks else {})


@dataclass(frozen=True)
class LatentAttention:
    """Multi-head latent attention (arXiv 2405.04434). It caches one latent vector and one rotated key for a token.

    Keys and values are never expanded. Each head's query is mapped into the latent space instead, and so is read
    against the cache directly. What the head attended to is then mapped out of that space.
    """

    heads: int
    query_rank: int
    latent_size: int
    plain_size: int  # This part of a head's query has no RoPE.
    value_size: int
    rope: Rope
    norm_epsilon: float

    @property
    def query_size(self) -> int:
        return self.plain_size + self.rope.size

    @property
    def cached_size(self) -> int:
        return self.latent_size + self.rope.size

    def linears(self, hidden: int) -> list[Linear]:
        return [
            Linear("self_attn.kv_a_proj_with_mqa", self.cached_size, hidden),
            Linear("self_attn.q_a_proj", self.query_rank, hidden),
            Linear("self_attn.q_b_proj", self.heads * self.query_size, self.query_rank),
            Linear("self_attn.k_b_proj", self.latent_size, self.plain_size, stack=self.heads),
            Linear("self_attn.v_b_proj", self.value_size, self.latent_size, stack=self.heads),
            Linear("self_attn.o_proj", hidden, self.heads * self.value_size),
        ]

    def other_tensors(self, hidden: int) -> dict[str, Shape]:
        return {
            "self_attn.kv_a_layernorm.weight": (self.latent_size,),
            "self_attn.q_a_layernorm.weight": (self.query_rank,),
        }
