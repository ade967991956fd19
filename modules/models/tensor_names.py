"""Finds each tensor of a spec in a source, which may name it otherwise or keep it inside a larger one."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from modules.models.model_files import NOT_TEXT, Shape
from modules.models.spec import EMBEDDINGS, HEAD, ModelSpec
from modules.models.tensors import TensorSource

_MIXTRAL = {"gate": "w1", "up": "w3", "down": "w2"}
# Some files stack the rows of several matrices in one tensor.
_JOINT_TENSORS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkv_z": ("in_proj_qkv", "in_proj_z"),
    "in_proj_b_a": ("in_proj_b", "in_proj_a"),
}
_NOT_NEEDED = re.compile(r"inv_freq$|^(model\.)?mtp\.")  # The `mtp` tensors are for multi-token prediction.
_ROUTERS = ("block_sparse_moe.gate", "block_sparse_moe.router.layer", "block_sparse_moe.router")


class Part(NamedTuple):
    """Some rows of a source's tensor."""

    name: str
    first_row: int
    rows: int


class MissingTensor(Exception):
    """Its message is the tensor's name and the shape that it should have."""


def find_parts(spec: ModelSpec, source: TensorSource) -> dict[str, Part]:
    parts, shapes = {}, spec.shapes()
    for name, shape in shapes.items():
        candidates = (
            Part(stored, first_row, shape[0] if len(shape) > 1 else 1)
            for whole, whole_shape, first_row in _containers(spec, shapes, name)
            if (stored := source.find(_spellings(whole), whole_shape))
        )
        if (part := next(candidates, None)) is None:
            raise MissingTensor(f"{name} of shape {list(shape)}")
        parts[name] = part
    return parts


def _spellings(name: str) -> list[str]:
    """Returns the names that a tensor may have. A vision model's checkpoint keeps its decoder under a prefix."""
    inner = name.removeprefix("model.")
    return [name, inner, f"language_model.{name}", f"model.language_model.{inner}", f"model.text_model.{inner}"]


def _containers(spec: ModelSpec, shapes: Mapping[str, Shape], name: str) -> Iterator[tuple[str, Shape, int]]:
    """The tensors that may hold this one, each with its shape and the row at which this one begins."""
    yield name, (shape := shapes[name]), 0
    rows, inputs = shape[0], shape[-1]
    module, _, own = name.removesuffix(".weight").rpartition(".")
    for joint, members in _JOINT_TENSORS.items():
        if own in members:
            sizes = [shapes[f"{module}.{member}.weight"][0] for member in members]
            yield f"{module}.{joint}.weight", (sum(sizes), inputs), sum(sizes[: members.index(own)])
    if spec.tied_embeddings and name in (EMBEDDINGS, f"{HEAD}.weight"):
        yield from ((tied, shape, 0) for tied in (EMBEDDINGS, f"{HEAD}.weight"))
    elif own == "conv1d":
        yield name, (rows, 1, inputs), 0
    elif found := re.fullmatch(r"(.*)\.mlp\.gate\.weight", name):
        yield from ((f"{found[1]}.{router}.weight", shape, 0) for router in _ROUTERS)
    elif found := re.fullmatch(r"(.*)\.mlp\.experts\.(\d+)\.(\w+)_proj\.weight", name):
        layer, expert, role = found[1], int(found[2]), found[3]
        experts = shapes[f"{layer}.mlp.gate.weight"][0]
        yield f"{layer}.mlp.experts.{role}_proj.weight", (experts, *shape), expert * rows
        yield f"{layer}.block_sparse_moe.experts.{expert}.{_MIXTRAL[role]}.weight", shape, 0
        count, joint, granite = (1, "down", "output") if role == "down" else (2, "gate_up", "input")
        stacks = [f"{block}.experts.{joint}_proj" for block in ("mlp", "block_sparse_moe")]
        for stack in (*stacks, f"block_sparse_moe.{granite}_linear.weight"):
            yield f"{layer}.{stack}", (experts, count * rows, inputs), (count * expert + (role == "up")) * rows


def unused_tensors(spec: ModelSpec, source: TensorSource) -> list[str]:
    """Returns the tensors that the spec does not use, except those known not to matter. Raises `MissingTensor`."""
    others = source.shapes.keys() - {part.name for part in find_parts(spec, source).values()}
    return sorted(name for name in others if not (NOT_TEXT.search(name) or _NOT_NEEDED.search(name)))
