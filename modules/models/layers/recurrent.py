"""The mixers that cache one state of a fixed size for a whole sequence."""

from dataclasses import dataclass

from modules.models.layers.linear import Linear
from modules.models.model_files import Shape


@dataclass(frozen=True)
class GatedDeltaNet:
    """Linear attention with the gated delta rule (arXiv 2412.06464)."""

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

    def other_tensors(self, hidden: int) -> dict[str, Shape]:
        return {
            "linear_attn.conv1d.weight": (self.channels, self.conv_size),
            "linear_attn.A_log": (self.value_heads,),
            "linear_attn.dt_bias": (self.value_heads,),
            "linear_attn.norm.weight": (self.value_size,),
        }


@dataclass(frozen=True)
class ShortConvolution:
    """LFM2's convolution over the last few tokens, with one gate before it and one after it."""

    channels: int
    conv_size: int

    @property
    def state_floats(self) -> int:
        return (self.conv_size - 1) * self.channels

    def linears(self, hidden: int) -> list[Linear]:
        return [Linear("conv.in_proj", 3 * self.channels, hidden), Linear("conv.out_proj", hidden, self.channels)]

    def other_tensors(self, hidden: int) -> dict[str, Shape]:
        return {"conv.conv.weight": (self.channels, self.conv_size)}


@dataclass(frozen=True)
class Mamba2:
    """A selective state space model with one decay for each head (arXiv 2405.21060)."""

    heads: int
    head_size: int
    groups: int  # The heads of a group share their B and C, and are normed together.
    state_size: int
    conv_size: int
    conv_bias: bool
    is_converted: bool = False  # llama.cpp's converter stores -exp(A_log) in place of A_log.

    def __post_init__(self) -> None:
        if self.heads % self.groups or not self.head_size:
            raise ValueError("its Mamba heads do not fit together")

    @property
    def inner_size(self) -> int:
        return self.heads * self.head_size

    @property
    def channels(self) -> int:
        """The convolution covers the inputs, B and C."""
        return self.inner_size + 2 * self.groups * self.state_size

    @property
    def state_floats(self) -> int:
        return (self.conv_size - 1) * self.channels + self.inner_size * self.state_size

    def linears(self, hidden: int) -> list[Linear]:
        return [
            Linear("mamba.in_proj", self.inner_size + self.channels + self.heads, hidden),
            Linear("mamba.out_proj", hidden, self.inner_size),
        ]

    def other_tensors(self, hidden: int) -> dict[str, Shape]:
        tensors: dict[str, Shape] = {f"mamba.{name}": (self.heads,) for name in ("A_log", "dt_bias", "D")}
        tensors |= {"mamba.conv1d.weight": (self.channels, self.conv_size), "mamba.norm.weight": (self.inner_size,)}
        return tensors | ({"mamba.conv1d.bias": (self.channels,)} if self.conv_bias else {})
