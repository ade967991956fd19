"""GGUF's quantised types. Each has a small decoder that takes its blocks apart into one common form."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


class Fields(NamedTuple):
    """A weight is `d * scale * (quant - offset) - dmin * min`. Each array has a row for each block."""

    quants: NDArray[Any]  # In a type with a codebook, these are its indices.
    d: Bytes | None  # `d` and `dmin` are 16-bit floats.
    dmin: Bytes | None = None
    scales: NDArray[Any] | None = None  # `scales` and `mins` have a value for each sub-block. None stands for 1.
    mins: NDArray[Any] | None = None
    signs: Bytes | None = None  # A type with a codebook has its quants' top bits here, eight to a byte, lowest first.


@dataclass(frozen=True)
class Codebook:
    """A table whose entries give the low bits of several quants. A quant's top bit, its sign, is stored apart."""

    name: str  # the type under which the gguf package has it
    entry: int  # the weights in an entry
    index_bits: int
    has_parity: bool = False  # whether an even number of every eight signs is set
    sign_span: int = 1  # the weights that share a sign

    def entries(self) -> Bytes:
        return _grid(self.name)

    def levels(self) -> tuple[int, ...]:
        """In IQ1 a sign does not negate a weight, but says whether an eighth is added to it or taken off."""
        tables = _tables(self.name)
        values = tables.grid_map + (0,) * (len(tables.grid_map) % 2)
        if self.sign_span > 1:
            return tuple(int(8 * (value + sign * tables.delta)) for sign in (1, -1) for value in values)
        return tuple(sign * value for sign in (1, -1) for value in values)


@dataclass(frozen=True)
class QuantType:
    block: int  # the number of weights in a block
    block_bytes: int
    planes: tuple[int, ...]  # a quant's bits, lowest first, in the groups that are stored apart
    decode: Callable[[Bytes], Fields]
    offset: int = 0
    sub_block: int = 0  # weights that share a scale, if it has scales
    has_dmin: bool = False
    # In types whose quants are indices, this returns the value that each stands for, with the offset taken off.
    levels: Callable[[], tuple[int, ...]] | None = None
    # Types whose scales are floats have no `d`. F32 occurs only in the kernels, after a codebook was looked up.
    scale_format: Literal["integer", "E8M0", "E4M3", "F32"] = "integer"
    codebook: Codebook | None = None
    d_unit: float = 1  # `d` is multiplied by this, so that the scales and the levels can be whole numbers.

    @property
    def has_d(self) -> bool:
        return self.scale_format == "integer"


def _tables(name: str) -> Any:
    """Returns the gguf package's class for a type. The import is slow, so it waits until a table is needed."""
    from gguf import quants

    return getattr(quants, name)


@functools.cache
def _grid(name: str) -> Bytes:
    """Returns a codebook, with each value replaced by the number of its level."""
    tables = _tables(name)
    tables.init_grid()
    return np.searchsorted(tables.grid_map, tables.grid[0, 0]).astype(np.uint8)


def _iq4_levels() -> tuple[int, ...]:
    return _tables("IQ4_NL").kvalues


def _fp4_levels() -> tuple[int, ...]:
    """Returns twice the values of the 4-bit floats, which makes them whole. The scales are halved to match."""
    return _tables("MXFP4").kvalues


def _bits(packed: Bytes, bits: int, run: int) -> Bytes:
    """Each `run` bytes hold `run` values in their lowest bits, the next `run` values above those, and so on."""
    runs = np.ascontiguousarray(packed).reshape(len(packed), -1, 1, run)
    word = np.dtype(f"u{min(run, 8)}")  # several values at once
    words, mask = runs.view(word), np.frombuffer(bytes([2**bits - 1] * word.itemsize), word)
    return ((words >> np.arange(0, 8, bits, dtype=word)[:, None]) & mask).view(np.uint8).reshape(len(packed), -1)


def _joined(low: NDArray[Any], high: NDArray[Any], shift: int) -> Bytes:
    return low | high * np.uint8(1 << shift)


def _negated(half: Bytes) -> Bytes:
    return half ^ np.array([0, 0x80], np.uint8)


def _less(values: Bytes, offset: int) -> NDArray[np.int8]:
    return values.view(np.int8) - np.int8(offset)


def _scales_and_mins(packed: Bytes) -> tuple[NDArray[Any], NDArray[Any]]:
    """Unpacks the scales and mins of Q4_K and Q5_K.

    The last four of each lie in nibbles, and their top two bits are stored above the first four.
    """
    scales, mins, nibbles = packed[:, :4], packed[:, 4:8], packed[:, 8:]
    return (
        np.hstack([scales & 63, _joined(nibbles & 15, scales >> 6, 4)]),
        np.hstack([mins & 63, _joined(nibbles >> 4, mins >> 6, 4)]),
    )


def _q4_0(raw: Bytes) -> Fields:
    return Fields(_bits(raw[:, 2:], 4, 16), raw[:, :2])


def _q4_1(raw: Bytes) -> Fields:
    return Fields(_bits(raw[:, 4:], 4, 16), raw[:, :2], _negated(raw[:, 2:4]))


def _five_bits(raw: Bytes) -> Bytes:
    return _joined(_bits(raw[:, 4:], 4, 16), np.unpackbits(raw[:, :4], axis=1, bitorder="little"), 4)


def _q5_0(raw: Bytes) -> Fields:
    return Fields(_five_bits(raw[:, 2:]), raw[:, :2])


def _q5_1(raw: Bytes) -> Fields:
    return Fields(_five_bits(raw[:, 4:]), raw[:, :2], _negated(raw[:, 2:4]))


def _q8_0(raw: Bytes) -> Fields:
    return Fields(raw[:, 2:] ^ np.uint8(128), raw[:, :2])


def _q2_k(raw: Bytes) -> Fields:
    return Fields(_bits(raw[:, 16:80], 2, 32), raw[:, 80:82], raw[:, 82:], raw[:, :16] & 15, raw[:, :16] >> 4)


def _q3_k(raw: Bytes) -> Fields:
    scales = _joined(_bits(raw[:, 96:104], 4, 8), _bits(raw[:, 104:108], 2, 4), 4)
    return Fields(
        _joined(_bits(raw[:, 32:96], 2, 32), _bits(raw[:, :32], 1, 32), 2), raw[:, 108:], None, _less(scales, 32)
    )


def _q4_k(raw: Bytes) -> Fields:
    return Fields(_bits(raw[:, 16:], 4, 32), raw[:, :2], raw[:, 2:4], *_scales_and_mins(raw[:, 4:16]))


def _q5_k(raw: Bytes) -> Fields:
    quants = _joined(_bits(raw[:, 48:], 4, 32), _bits(raw[:, 16:48], 1, 32), 4)
    return Fields(quants, raw[:, :2], raw[:, 2:4], *_scales_and_mins(raw[:, 4:16]))


def _q6_k(raw: Bytes) -> Fields:
    quants = _joined(_bits(raw[:, :128], 4, 64), _bits(raw[:, 128:192], 2, 32), 4)
    return Fields(quants, raw[:, 208:], None, raw[:, 192:208].view(np.int8))


def _iq4_xs(raw: Bytes) -> Fields:
    scales = _joined(_bits(raw[:, 4:8], 4, 1), _bits(raw[:, 2:4], 2, 1), 4)
    return Fields(_bits(raw[:, 8:], 4, 16), raw[:, :2], None, _less(scales, 32))


def _unsigned(raw: Bytes, size: int) -> NDArray[Any]:
    return np.ascontiguousarray(raw).view(f"u{size}")


def _split(words: NDArray[Any], bits: int) -> Bytes:
    """Returns the four values of `bits` bits with which each word begins."""
    values = [(words >> place * bits).astype(np.uint8) & (2**bits - 1) for place in range(4)]
    return np.stack(values, axis=-1).reshape(len(words), -1)


def _indices(low: Bytes, high: NDArray[Any]) -> NDArray[Any]:
    return low | high.astype(np.uint16) << 8


def _with_parity(signs: NDArray[Any]) -> Bytes:
    """Adds to seven signs the eighth, which makes their parity even."""
    parity: NDArray[Any] = signs ^ signs >> 4
    parity ^= parity >> 2
    return signs | (parity ^ parity >> 1) << 7


def _odd(scales: NDArray[Any]) -> Bytes:
    return scales.astype(np.uint8) * 2 + 1


def _iq1_s(raw: Bytes) -> Fields:
    words = _unsigned(raw[:, 34:], 2)
    signs = np.packbits(words >> 15, axis=1, bitorder="little")
    return Fields(_indices(raw[:, 2:34], _split(words, 3)), raw[:, :2], scales=_odd(words >> 12 & 7), signs=signs)


def _iq1_m(raw: Bytes) -> Fields:
    """`d` lies in the top nibbles of the four words that hold the scales."""
    nibbles, words = _bits(raw[:, 32:48], 4, 1), _unsigned(raw[:, 48:], 2)
    d = _joined(raw[:, 49::4] >> 4, raw[:, 51::4] >> 4, 4)
    signs = np.packbits(nibbles >> 3, axis=1, bitorder="little")
    return Fields(_indices(raw[:, :32], nibbles & 7), d, scales=_odd(_split(words, 3)), signs=signs)


def _xxs(d: Bytes, indices: Bytes, words: NDArray[Any]) -> Fields:
    """Each word has the signs and the scale of 32 weights."""
    return Fields(indices, d, scales=_odd(words >> 28), signs=_with_parity(_split(words, 7)))


def _iq2_xxs(raw: Bytes) -> Fields:
    words = _unsigned(raw[:, 2:], 4)
    return _xxs(raw[:, :2], words[:, ::2].copy().view(np.uint8), words[:, 1::2])


def _iq2_xs(raw: Bytes) -> Fields:
    words = _unsigned(raw[:, 2:66], 2)
    signs = _with_parity((words >> 9).astype(np.uint8))
    return Fields(words & 511, raw[:, :2], scales=_odd(_bits(raw[:, 66:], 4, 1)), signs=signs)


def _iq2_s(raw: Bytes) -> Fields:
    indices = _indices(raw[:, 2:34], _bits(raw[:, 66:74], 2, 1))
    return Fields(indices, raw[:, :2], scales=_odd(_bits(raw[:, 74:], 4, 1)), signs=raw[:, 34:66])


def _iq3_xxs(raw: Bytes) -> Fields:
    return _xxs(raw[:, :2], raw[:, 2:66], _unsigned(raw[:, 66:], 4))


def _iq3_s(raw: Bytes) -> Fields:
    indices = _indices(raw[:, 2:66], np.unpackbits(raw[:, 66:74], axis=1, bitorder="little"))
    return Fields(indices, raw[:, :2], scales=_odd(_bits(raw[:, 106:], 4, 1)), signs=raw[:, 74:106])


def _mxfp4(raw: Bytes) -> Fields:
    return Fields(_bits(raw[:, 1:], 4, 16), None, None, raw[:, :1])


def _nvfp4(raw: Bytes) -> Fields:
    """The scales have no sign bit, and llama.cpp reads the code for NaN as 0."""
    return Fields(_bits(raw[:, 4:], 4, 8), None, None, np.where(raw[:, :4] == 0x7F, np.uint8(0), raw[:, :4] & 0x7F))


def _coded(size: int, decode: Callable[[Bytes], Fields], book: Codebook, sub_block: int, **more: Any) -> QuantType:
    planes = (2 if book.entry == 8 else 3, 1)
    return QuantType(256, size, planes, decode, sub_block=sub_block, levels=book.levels, codebook=book, **more)


QUANT_TYPES: Mapping[str, QuantType] = MappingProxyType(
    {
        "Q4_0": QuantType(32, 18, (4,), _q4_0, offset=8),
        "Q4_1": QuantType(32, 20, (4,), _q4_1, has_dmin=True),
        "Q5_0": QuantType(32, 22, (4, 1), _q5_0, offset=16),
        "Q5_1": QuantType(32, 24, (4, 1), _q5_1, has_dmin=True),
        "Q8_0": QuantType(32, 34, (8,), _q8_0, offset=128),
        "Q2_K": QuantType(256, 84, (2,), _q2_k, sub_block=16, has_dmin=True),
        "Q3_K": QuantType(256, 110, (2, 1), _q3_k, offset=4, sub_block=16),
        "Q4_K": QuantType(256, 144, (4,), _q4_k, sub_block=32, has_dmin=True),
        "Q5_K": QuantType(256, 176, (4, 1), _q5_k, sub_block=32, has_dmin=True),
        "Q6_K": QuantType(256, 210, (4, 2), _q6_k, offset=32, sub_block=16),
        "IQ1_S": _coded(50, _iq1_s, Codebook("IQ1_S", 8, 11, sign_span=32), 32, offset=9, d_unit=1 / 8),
        "IQ1_M": _coded(56, _iq1_m, Codebook("IQ1_M", 8, 11, sign_span=8), 16, offset=9, d_unit=1 / 8),
        "IQ2_XXS": _coded(66, _iq2_xxs, Codebook("IQ2_XXS", 8, 8, has_parity=True), 32, offset=43, d_unit=1 / 8),
        "IQ2_XS": _coded(74, _iq2_xs, Codebook("IQ2_XS", 8, 9, has_parity=True), 16, offset=43, d_unit=1 / 8),
        "IQ2_S": _coded(82, _iq2_s, Codebook("IQ2_S", 8, 10), 16, offset=43, d_unit=1 / 8),
        "IQ3_XXS": _coded(98, _iq3_xxs, Codebook("IQ3_XXS", 4, 8, has_parity=True), 32, offset=62, d_unit=1 / 4),
        "IQ3_S": _coded(110, _iq3_s, Codebook("IQ3_S", 4, 9), 32, offset=15),
        "IQ4_NL": QuantType(32, 18, (4,), _q4_0, offset=128, levels=_iq4_levels),
        "IQ4_XS": QuantType(256, 136, (4,), _iq4_xs, offset=128, sub_block=32, levels=_iq4_levels),
        "MXFP4": QuantType(32, 17, (4,), _mxfp4, offset=12, sub_block=32, levels=_fp4_levels, scale_format="E8M0"),
        "NVFP4": QuantType(64, 36, (4,), _nvfp4, offset=12, sub_block=16, levels=_fp4_levels, scale_format="E4M3"),
    }
)


def _float_scales(kind: QuantType, stored: Bytes) -> NDArray[np.float32]:
    """Returns half of each 8-bit float. An E4M3 is a 16-bit float with fewer bits and a bias that is less by 8."""
    if kind.scale_format == "E8M0":
        return np.ldexp(np.float32(1), stored.astype(np.int32) - 128)
    return (stored.astype(np.uint16) << 7).view(np.float16).astype(np.float32) * np.float32(2**7)


def dequantised(kind: QuantType, rows: Bytes) -> NDArray[np.float32]:
    quants, d, dmin, scales, mins, signs = kind.decode(rows.reshape(-1, kind.block_bytes))
    if kind.codebook and signs is not None:
        top_bits = np.unpackbits(signs, axis=1, bitorder="little").repeat(kind.codebook.sign_span, axis=1)
        quants = _joined(kind.codebook.entries()[quants].reshape(top_bits.shape), top_bits, kind.planes[0])

    def factors(half: Bytes | None, stored: Any) -> NDArray[np.float32]:
        if half is None:
            return _float_scales(kind, stored)[:, :, None]
        floats = np.ascontiguousarray(half).view(np.float16).astype(np.float32) * np.float32(kind.d_unit)
        return (floats if stored is None else floats * stored)[:, :, None]

    if kind.levels:
        values = np.array(kind.levels(), np.float32)[quants]
    else:
        values = np.subtract(quants, kind.offset, dtype=np.float32)
    values = values.reshape(len(quants), -1, kind.sub_block or kind.block)
    values *= factors(d, scales)
    if dmin is not None:
        values -= factors(dmin, mins)
    return values.reshape(len(rows), -1)
