"""Tensor sources: a model's weights by the names that transformers gives them, wherever they are stored."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import safe_open

from modules.loaders.layout import Shape, tensor_shapes, weight_files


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
        for file in weight_files(folder):
            for name, shape in tensor_shapes(file).items():
                self.shapes[name], self._files[name] = shape, file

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
