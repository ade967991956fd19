"""The forms that a safetensors model's weights can take in memory."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Precision:
    name: str
    bytes_per_weight: float
    cache_element_bytes: int
    # A trial allows at least this deviation. In int8, one input that rounds the other way moves the logits that far.
    tolerance: float
    packed: bool = False  # whether the weights are laid out for Tiller's kernels

    @property
    def cache_kind(self) -> str:
        return f"F{8 * self.cache_element_bytes}"


INT8 = Precision("int8", 1.1, 2, 0.1, packed=True)
EXACT = Precision("32-bit floats", 2, 4, 1e-3, packed=True)
FLOAT32 = Precision("32-bit floats", 4, 4, 1e-3)
HALF = Precision("half precision", 2, 2, 0.002)
NF4 = Precision("nf4", 0.6, 2, 0.05)
AS_STORED = Precision("its own quantisation", 0, 2, 0.05)

BFLOAT16_CAPABILITY = 8  # NVIDIA's cards have bf16 from this compute capability on.
_OVERFLOWING_TYPES = frozenset({"gemma3", "gemma3_text", "gemma3n", "gemma3n_text", "glm4", "plamo2"})


def overflows_in_float16(config: Mapping[str, object]) -> bool:
    """Whether the family's activations are known to pass 65,504, so that it needs bf16 or 32-bit floats."""
    text = config.get("text_config")
    return config.get("model_type") in _OVERFLOWING_TYPES or (isinstance(text, dict) and overflows_in_float16(text))
