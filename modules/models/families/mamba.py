"""What the families with Mamba-2 layers share."""

import math
from types import MappingProxyType
from typing import Any, Literal

from pydantic import AliasChoices, Field, PositiveInt

from modules.models.family import Family
from modules.models.gguf.header import Unsupported
from modules.models.layers.recurrent import Mamba2

_NO_LIMIT = ([0, math.inf], [0, {"__float__": "Infinity"}])  # transformers spells infinity in the second way.


class MambaHybrid(Family):
    gguf_keys = MappingProxyType(
        {
            "ssm.conv_kernel": "mamba_d_conv",
            "ssm.state_size": "mamba_d_state",
            "ssm.group_count": "mamba_n_groups",
            "ssm.time_step_rank": "mamba_n_heads",
            "ssm.inner_size": "mamba_inner_size",
        }
    )
    gguf_tensors = MappingProxyType(
        {
            "ssm_in": "mamba.in_proj",
            "ssm_conv1d": "mamba.conv1d",
            "ssm_a": "mamba.A_log",
            "ssm_d": "mamba.D",
            "ssm_dt.bias": "mamba.dt_bias",
            "ssm_norm": "mamba.norm",
            "ssm_out": "mamba.out_proj",
        }
    )

    mamba_n_heads: PositiveInt = Field(128, validation_alias=AliasChoices("mamba_n_heads", "mamba_num_heads"))
    mamba_n_groups: PositiveInt = Field(8, validation_alias=AliasChoices("mamba_n_groups", "n_groups"))
    mamba_d_state: PositiveInt = Field(128, validation_alias=AliasChoices("mamba_d_state", "ssm_state_size"))
    mamba_d_conv: PositiveInt = Field(4, validation_alias=AliasChoices("mamba_d_conv", "conv_kernel"))
    mamba_conv_bias: bool = Field(True, validation_alias=AliasChoices("mamba_conv_bias", "use_conv_bias"))
    mamba_proj_bias: Literal[False] = False
    mamba_inner_size: PositiveInt | None = None  # Only a GGUF file gives this.
    time_step_limit: list[Any] | None = None

    def mamba(self, index: int, inner_size: int) -> Mamba2:
        if self.time_step_limit not in (None, *_NO_LIMIT) or self.hidden_act != "silu":
            raise Unsupported("this kind of Mamba layer")
        return Mamba2(
            heads=self.mamba_n_heads,
            head_size=(self.mamba_inner_size or inner_size) // self.mamba_n_heads,
            groups=self.mamba_n_groups,
            state_size=self.mamba_d_state,
            conv_size=self.mamba_d_conv,
            conv_bias=self.gguf_has(index, "mamba.conv1d.bias") if self.is_gguf else self.mamba_conv_bias,
            is_converted=self.is_gguf,
        )
