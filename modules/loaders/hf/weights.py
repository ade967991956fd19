"""Builds a transformers model with packed linear layers, reading one tensor at a time."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError, safe_open
from transformers.pytorch_utils import Conv1D

from modules.errors import LoadError
from modules.loaders.files import weight_files
from modules.loaders.fused.linear import Arena, PackedLinear

logger = logging.getLogger(__name__)

Reader = Callable[[str], torch.Tensor]


class Checkpoint:
    """The safetensors files of a model; empty for other formats."""

    def __init__(self, folder: Path) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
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


def stream_packed(model_class: Any, config: Any, checkpoint: Checkpoint, int8: bool, trust_remote_code: bool) -> Any:
    """None if the checkpoint's names are not the model's, so that transformers has to convert it."""
    with init_empty_weights(include_buffers=False):
        model = model_class.from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)
    model.tie_weights()
    stored_as = _stored_names(model, checkpoint)
    if any(name not in stored_as for name, _ in model.named_parameters(remove_duplicate=False)):
        return None

    def read(name: str) -> torch.Tensor:
        return checkpoint.read(stored_as[name])

    pack_linears(model, int8, read)
    for name, _ in list(model.named_parameters(remove_duplicate=False)):
        owner_name, _, attribute = name.rpartition(".")
        owner = model.get_submodule(owner_name)
        if type(owner) is torch.nn.Embedding:  # stays in its file, of which only the rows in use are read
            owner.register_forward_hook(lambda _module, _inputs, output: output.float())
            tensor = read(name)
        else:
            tensor = read(name).to(torch.float32, copy=True)
        setattr(owner, attribute, torch.nn.Parameter(tensor, requires_grad=False))
    for name, buffer in model.named_buffers():
        if name in stored_as:
            buffer.copy_(read(name))
    return model.eval()


def _stored_names(model: Any, checkpoint: Checkpoint) -> dict[str, str]:
    """For each of the model's tensors, its name in the checkpoint or that of a tensor it is tied to."""
    tensors = model.state_dict(keep_vars=True)
    tied: dict[int, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        tied[id(tensor)] += [name, name.removeprefix(f"{model.base_model_prefix}.")]
    return {
        name: stored[0]
        for name, tensor in tensors.items()
        if (stored := [n for n in (name, *tied[id(tensor)]) if checkpoint.shapes.get(n) == tuple(tensor.shape)])
    }


def pack_linears(model: Any, int8: bool, read: Reader | None = None) -> None:
    read, arena = read or model.get_parameter, Arena()
    for name in [name for name, module in model.named_modules() if type(module) in (torch.nn.Linear, Conv1D)]:
        module = model.get_submodule(name)
        bias = None if module.bias is None else read(f"{name}.bias")
        weight = partial(_read_matrix, read, f"{name}.weight", isinstance(module, Conv1D))
        model.set_submodule(name, PackedLinear(weight, bias, int8, arena))


def _read_matrix(read: Reader, name: str, is_transposed: bool) -> torch.Tensor:
    return read(name).T if is_transposed else read(name)
