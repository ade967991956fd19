"""Builds a transformers model with packed linear layers, reading one tensor at a time."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers.pytorch_utils import Conv1D

from modules.kernels.packed_weights import PackedWeights
from modules.loaders.transformers.packed_linear import PackedLinear
from modules.models.slices import TransposedSlice
from modules.models.tensors import PLAIN_TYPES, MemorySource, TensorSource

_TEXT_PARTS = ("language_model", "text_model")  # A vision model's checkpoint keeps its decoder under one of these.


def build_packed(model_class: Any, config: Any, weights: PackedWeights, trust_remote_code: bool) -> Any:
    """Returns the model, or None if the source's tensor names differ and transformers has to convert them."""
    with init_empty_weights(include_buffers=False):
        model = model_class.from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)
    model.tie_weights()
    stored_as = _stored_names(model, weights.source)
    if any(name not in stored_as for name, _ in model.named_parameters(remove_duplicate=False)):
        return None

    def read(name: str) -> torch.Tensor:
        return _as_torch(weights.source, stored_as[name])

    _pack_linears(model, weights, stored_as)
    for name, _ in list(model.named_parameters(remove_duplicate=False)):
        owner_name, _, attribute = name.rpartition(".")
        owner = model.get_submodule(owner_name)
        if type(owner) is torch.nn.Embedding:  # An embedding stays in its file, and only the rows in use are read.
            owner.register_forward_hook(lambda _module, _inputs, output: output.float())
            tensor = read(name)
        else:
            tensor = read(name).to(torch.float32, copy=True)
        setattr(owner, attribute, torch.nn.Parameter(tensor, requires_grad=False))
    for name, buffer in model.named_buffers():
        if name in stored_as:
            buffer.copy_(read(name))
    return model.eval()


def _as_torch(source: TensorSource, name: str) -> torch.Tensor:
    """Returns a torch tensor that shares the source's memory."""
    kind, data = source.read(name)
    tensor = torch.from_numpy(data.view("i2" if kind == "BF16" else PLAIN_TYPES[kind])).reshape(source.shapes[name])
    return tensor.view(torch.bfloat16) if kind == "BF16" else tensor


def in_memory(model: Any) -> MemorySource:
    return MemorySource({name: tensor.float().numpy() for name, tensor in model.state_dict().items()})


def pack_in_place(model: Any, int8: bool) -> None:
    source = in_memory(model)
    _pack_linears(model, PackedWeights(source, int8), {name: name for name in source.shapes})


def _stored_names(model: Any, source: TensorSource) -> dict[str, str]:
    """For each of the model's tensors, its name in the source or that of a tensor it is tied to."""
    tensors = model.state_dict(keep_vars=True)
    tied: dict[int, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        inner = name.removeprefix(f"{model.base_model_prefix}.")
        tied[id(tensor)] += [name, inner, f"language_model.{name}", *(f"model.{part}.{inner}" for part in _TEXT_PARTS)]
    return {
        name: stored
        for name, tensor in tensors.items()
        if (stored := source.find([name, f"language_model.{name}", *tied[id(tensor)]], tuple(tensor.shape)))
    }


def _pack_linears(model: Any, weights: PackedWeights, stored_as: Mapping[str, str]) -> None:
    for name in [name for name, module in model.named_modules() if type(module) in (torch.nn.Linear, Conv1D)]:
        stored = stored_as[f"{name}.weight"]
        rows, columns = weights.source.shapes[stored]
        is_transposed = isinstance(model.get_submodule(name), Conv1D)
        weight = TransposedSlice(stored, columns, rows, columns=columns) if is_transposed else stored
        matrix = weights.matrix(weight, stored_as.get(f"{name}.bias"))
        model.set_submodule(name, PackedLinear(matrix))
