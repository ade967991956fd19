"""gpt-oss, which has attention sinks, a window in every other layer, and experts with biases and a clamped gate."""

from dataclasses import replace
from types import MappingProxyType
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from modules.models.family import Family, LayerTypes
from modules.models.layers.attention import Rope
from modules.models.layers.feed_forward import ClampedGate, Mlp
from modules.models.spec import LayerSpec, ModelSpec, Naming


class GptOss(Family):
    model_type, architecture = "gpt_oss", "gpt-oss"
    # The plan has already checked `quantization_config`.
    inert_keys = ("experts_per_token", "initial_context_length", "quantization_config")
    gguf_window_pattern = 2
    # llama.cpp reads a second base for the windows. No gpt-oss has one, so a file with one is left to llama.cpp.
    gguf_keys = MappingProxyType({"rope.scaling.yarn_truncate": "gguf_rounds_ramp", "rope.freq_base_swa": "gguf_base"})
    gguf_tensors = MappingProxyType({"attn_sinks.weight": "self_attn.sinks"})

    head_dim: PositiveInt | None = 64
    num_key_value_heads: PositiveInt | None = 8
    rms_norm_eps: float = 1e-5
    attention_bias: bool = True
    sliding_window: PositiveInt | None = 128
    layer_types: LayerTypes = None
    num_local_experts: PositiveInt | None = 128
    num_experts_per_tok: int = 4
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0
    rope_theta: PositiveFloat = 150_000.0
    rope_parameters: dict[str, Any] | None = {  # noqa: RUF012
        "rope_type": "yarn",
        "factor": 32,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    }
    gguf_rounds_ramp: bool = False  # The first GGUF files do not say that the model was trained without rounding.
    gguf_base: Literal[None] = None

    def spec(self) -> ModelSpec:
        naming = Naming((("mlp.gate.", "mlp.router."),), interleaves_experts=not self.is_gguf)
        return replace(super().spec(), naming=naming)

    def has_window(self, index: int) -> bool:
        return index % 2 == 0

    def rope(self, slides: bool) -> Rope | None:
        rope = super().rope(slides)
        return replace(rope, rounds_ramp=self.gguf_rounds_ramp) if rope and self.is_gguf else rope

    def mlp(self, size: int, name: str = "mlp") -> Mlp:
        return Mlp(size, ClampedGate(self.swiglu_alpha, self.swiglu_limit), has_bias=True, name=name)

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(replace(self.attention(index), has_sinks=True), replace(self.experts(), router_bias=True))
