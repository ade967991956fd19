"""Tensor sources: a model's weights by the names that transformers gives them, wherever they are stored."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from modules.errors import LoadError
from modules.loaders.files import weight_files

Shape = tuple[int, ...]


class TensorSource(ABC):
    shapes: Mapping[str, Shape]

    @abstractmethod
    def read(self, name: str) -> torch.Tensor:
        """In its stored precision. It is cheap to read again, so keep it no longer than needed."""

    def discard(self, name: str) -> None:  # noqa: B027
        """The tensor will not be read again."""

    def find(self, names: Sequence[str], shape: Shape) -> str | None:
        """The first of a tensor's possible names that is here with this shape."""
        return next((name for name in names if self.shapes.get(name) == shape), None)


class SafetensorsSource(TensorSource):
    """It has no tensors if the folder's weights are in another format."""

    def __init__(self, folder: Path) -> None:
        self.shapes: dict[str, Shape] = {}
        self._files: dict[str, Path] = {}
        files = weight_files(folder)
        for file in files:
            if not file.is_file():
                raise LoadError(f"{file} is missing; download the model again.")
            if file.suffix == ".safetensors":
                self._index(file)
        self.file_bytes = sum(file.stat().st_size for file in files)
        self.parameters = sum(map(math.prod, self.shapes.values())) or self.file_bytes // 4

    def _index(self, file: Path) -> None:
        try:
            with safe_open(file, "pt") as tensors:
                for name in tensors.keys():  # noqa: SIM118
                    self.shapes[name], self._files[name] = tuple(tensors.get_slice(name).get_shape()), file
        except (SafetensorError, OSError) as error:
            raise LoadError(f"{file} is truncated or damaged ({error}); download it again.") from None

    def read(self, name: str) -> torch.Tensor:
        """A mapping of its own, whose pages leave this process with the tensor."""
        with safe_open(self._files[name], "pt") as tensors:
            tensor: torch.Tensor = tensors.get_tensor(name)
        return tensor


class MemorySource(TensorSource):
    """For weights that transformers had to convert, or that an adapter was merged into."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = dict(tensors)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def read(self, name: str) -> torch.Tensor:
        return self._tensors[name]

    def discard(self, name: str) -> None:
        del self._tensors[name]
