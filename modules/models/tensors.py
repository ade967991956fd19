"""Tensor sources: a model's weights by the names that transformers gives them, wherever they are stored."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from modules.models.model_files import Shape, tensor_shapes, weight_files
from modules.models.quants import QUANT_TYPES, Bytes, dequantised

# numpy has no BF16.
PLAIN_TYPES: Mapping[str, str] = MappingProxyType(
    {"F64": "f8", "F32": "f4", "F16": "f2", "I64": "i8", "I32": "i4", "I16": "i2", "I8": "i1", "U8": "u1", "BOOL": "?"}
)


class Tensor(NamedTuple):
    kind: str  # as safetensors or GGUF names it
    data: Bytes  # the raw bytes, with all dimensions but the last flattened into rows

    def floats(self, rows: Any = slice(None)) -> NDArray[np.float32]:
        data = np.ascontiguousarray(self.data[rows])
        if self.kind in QUANT_TYPES:
            return dequantised(QUANT_TYPES[self.kind], data)
        if self.kind == "BF16":
            return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return data.view(PLAIN_TYPES[self.kind]).astype(np.float32)


class Place(NamedTuple):
    """Where in which file a tensor lies."""

    path: Path
    offset: int
    size: int
    kind: str
    shape: Shape

    def mapped(self) -> Tensor:
        """Maps the tensor on its own, so that its pages are released when it is no longer used."""
        data = (
            np.asarray(np.memmap(self.path, np.uint8, "c", self.offset, self.size)) if self.size else np.empty(0, "u1")
        )
        return Tensor(self.kind, data.reshape(math.prod(self.shape[:-1]) or 1, -1))


class TensorSource(ABC):
    shapes: Mapping[str, Shape]
    kinds: Mapping[str, str]

    @abstractmethod
    def read(self, name: str) -> Tensor:
        """Returns a tensor. Reading it again is cheap, so callers should not keep it longer than needed."""

    def discard(self, name: str) -> None:  # noqa: B027
        """Tells the source that this tensor will not be read again, so that its memory can be freed."""

    def find(self, names: Sequence[str], shape: Shape) -> str | None:
        """The first of a tensor's possible names that is here with this shape."""
        return next((name for name in names if self.shapes.get(name) == shape), None)


class FileSource(TensorSource):
    def __init__(self, places: Mapping[str, Place]) -> None:
        self.places = places
        self.shapes = {name: place.shape for name, place in places.items()}
        self.kinds = {name: place.kind for name, place in places.items()}

    def read(self, name: str) -> Tensor:
        return self.places[name].mapped()


class SafetensorsSource(FileSource):
    """The tensors of a folder's safetensors files. The source is empty if the weights are in another format."""

    def __init__(self, folder: Path) -> None:
        places = {}
        for path in weight_files(folder):
            # The safetensors library checks the header, but does not give its offsets.
            if shapes := tensor_shapes(path):
                with path.open("rb") as file:
                    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                    for name, shape in shapes.items():
                        start, end = header[name]["data_offsets"]
                        places[name] = Place(path, file.tell() + start, end - start, header[name]["dtype"], shape)
        super().__init__(places)


class MemorySource(TensorSource):
    """Holds weights that transformers had to convert, or that an adapter was merged into."""

    def __init__(self, arrays: Mapping[str, NDArray[np.float32]]) -> None:
        self._arrays = dict(arrays)
        self.shapes = {name: array.shape for name, array in arrays.items()}
        self.kinds = dict.fromkeys(arrays, "F32")

    def read(self, name: str) -> Tensor:
        array = np.ascontiguousarray(self._arrays[name])
        return Tensor("F32", array.reshape(-1, array.shape[-1]).view(np.uint8))

    def discard(self, name: str) -> None:
        del self._arrays[name]
