"""A matrix that lies somewhere inside a stored tensor."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from modules.models.tensors import Tensor, TensorSource

Reader = Callable[[str], Tensor]  # from a tensor's name


@dataclass(frozen=True)
class Slice:
    """Some rows of a tensor, in which all dimensions but the last count as rows."""

    name: str
    rows: int
    inputs: int
    first_row: int = 0
    step: int = 1

    def kind(self, source: TensorSource) -> str:
        return source.kinds[self.name]

    def names(self) -> tuple[str, ...]:
        """The tensors that this slice is read from."""
        return (self.name,)

    def read(self, tensors: Reader, start: int, end: int) -> Tensor:
        """Returns the matrix's rows from `start` to `end`."""
        kind, data = tensors(self.name)
        return Tensor(kind, data[self._stored(start, end)])

    def values(self, source: TensorSource) -> NDArray[np.float32]:
        """Reads a slice of a bias, in which each element counts as a row."""
        kind, data = source.read(self.name)
        elements = data.reshape(math.prod(source.shapes[self.name]), -1)
        return Tensor(kind, elements).floats(self._stored(0, self.rows)).ravel()

    def _stored(self, start: int, end: int) -> slice:
        return slice(self.first_row + start * self.step, self.first_row + min(end, self.rows) * self.step, self.step)


@dataclass(frozen=True)
class TransposedSlice(Slice):
    """The matrix's rows are the tensor's columns, and its inputs are the tensor's rows from `first_input` on."""

    first_input: int = 0
    columns: int = field(kw_only=True)

    def read(self, tensors: Reader, start: int, end: int) -> Tensor:
        kind, data = tensors(self.name)
        elements = data[self.first_input :][: self.inputs].reshape(self.inputs, self.columns, -1)
        rows = elements[:, self._stored(start, end)].swapaxes(0, 1)
        return Tensor(kind, rows.reshape(len(rows), -1))


@dataclass(frozen=True)
class Mxfp4Slice(Slice):
    """A checkpoint keeps MXFP4 in two tensors, `_blocks` and `_scales`. They are joined here into GGUF's blocks."""

    def kind(self, source: TensorSource) -> str:
        return "MXFP4"

    def names(self) -> tuple[str, ...]:
        return f"{self.name}_blocks", f"{self.name}_scales"

    def read(self, tensors: Reader, start: int, end: int) -> Tensor:
        blocks, scales = (tensors(name).data for name in self.names())
        scales = scales[self._stored(start, end)]
        blocks = blocks.reshape(-1, scales.shape[1], 16)[self._stored(start, end)]
        # A checkpoint's byte holds two neighbours, and GGUF's holds two weights that are 16 apart.
        quants = np.stack([blocks & 15, blocks >> 4], axis=-1).reshape(*scales.shape, 2, 16)
        joined = np.concatenate([scales[..., None], quants[:, :, 0] | quants[:, :, 1] << 4], axis=-1)
        return Tensor("MXFP4", joined.reshape(len(scales), -1))
