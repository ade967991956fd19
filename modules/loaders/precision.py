"""The forms that a safetensors model's weights can take in memory."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Precision:
    name: str
    bytes_per_weight: float
    cache_element_bytes: int
    tolerance: (
        float  # a trial's least limit. One input that rounds the other way moves int8 as far as int8 itself does.
    )
    packed: bool = False  # for Tiller's kernels

    @property
    def cache_kind(self) -> str:
        return f"F{8 * self.cache_element_bytes}"


INT8 = Precision("int8", 1.1, 2, 0.1, packed=True)
EXACT = Precision("32-bit floats", 2, 4, 1e-3, packed=True)
FLOAT32 = Precision("32-bit floats", 4, 4, 1e-3)
HALF = Precision("half precision", 2, 2, 0.002)
NF4 = Precision("nf4", 0.6, 2, 0.05)
AS_STORED = Precision("its own quantisation", 0, 2, 0.05)
