"""Finds each tensor of a spec in a source, which may name it otherwise or keep it inside a larger one."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from modules.models.model_files import NOT_TEXT, Shape
from modules.models.spec import EMBEDDINGS, HEAD, ModelSpec
from modules.models.tensors import TensorSource

_MIXTRAL = {"gate": "w1", "up": "w3", "down": "w2"}
_ROUTERS = ("block_sparse_moe.gate", "block_sparse_moe.router.layer", "block_sparse_moe.router")


class Part(NamedTuple):
    """Some rows of a source's tensor."""

    name: str
    first_row: int
    rows: int


class MissingTensor(Exception):
    """Its message is the tensor's name and the shape that it should have."""


def find_parts(spec: ModelSpec, source: TensorSource) -> dict[str, Part]:
    parts = {}
    for name, shape in spec.shapes().items():
        ways = (
            Part(stored, first_row, shape[0] if len(shape) > 1 else 1)
            for whole, whole_shape, first_row in _wholes(spec, name, shape)
            if (stored := source.find(_spellings(whole), whole_shape))
        )
        if (part := next(ways, None)) is None:
            raise MissingTensor(f"{name} of shape {list(shape)}")
        parts[name] = part
    return parts


def _spellings(name: str) -> list[str]:
    """A checkpoint that also sees keeps its decoder further in."""
    inner = name.removeprefix("model.")
    return [name, inner, f"language_model.{name}", f"model.language_model.{inner}", f"model.text_model.{inner}"]


def _wholes(spec: ModelSpec, name: str, shape: Shape) -> Iterator[tuple[str, Shape, int]]:
    """The tensors that may hold it, each with its shape and the row at which this one begins."""
    yield name, shape, 0
    rows, inputs = shape[0], shape[-1]
    queries, keys = spec.heads * spec.kv.head_size, spec.kv.heads * spec.kv.head_size
    if spec.tied_embeddings and name in (EMBEDDINGS, f"{HEAD}.weight"):
        yield from ((tied, shape, 0) for tied in (EMBEDDINGS, f"{HEAD}.weight"))
    elif found := re.fullmatch(r"(.*)\.([qkv])_proj\.weight", name):
        first_row = {"q": 0, "k": queries, "v": queries + keys}[found[2]]
        yield f"{found[1]}.qkv_proj.weight", (queries + 2 * keys, inputs), first_row
    elif found := re.fullmatch(r"(.*\.mlp)\.(gate|up)_proj\.weight", name):
        yield f"{found[1]}.gate_up_proj.weight", (2 * rows, inputs), rows * (found[2] == "up")
    elif found := re.fullmatch(r"(.*)\.mlp\.gate\.weight", name):
        yield from ((f"{found[1]}.{router}.weight", shape, 0) for router in _ROUTERS)
    elif found := re.fullmatch(r"(.*)\.mlp\.experts\.(\d+)\.(\w+)_proj\.weight", name):
        layer, expert, role = found[1], int(found[2]), found[3]
        yield f"{layer}.mlp.experts.{role}_proj.weight", (spec.experts, *shape), expert * rows
        yield f"{layer}.block_sparse_moe.experts.{expert}.{_MIXTRAL[role]}.weight", shape, 0
        count, joint, granite = (1, "down", "output") if role == "down" else (2, "gate_up", "input")
        stacks = [f"{block}.experts.{joint}_proj" for block in ("mlp", "block_sparse_moe")]
        for stack in (*stacks, f"block_sparse_moe.{granite}_linear.weight"):
            yield f"{layer}.{stack}", (spec.experts, count * rows, inputs), (count * expert + (role == "up")) * rows


def unused_tensors(spec: ModelSpec, source: TensorSource) -> list[str]:
    """Without those that are known not to matter. Raises `MissingTensor`."""
    others = source.shapes.keys() - {part.name for part in find_parts(spec, source).values()}
    return sorted(name for name in others if not (NOT_TEXT.search(name) or name.endswith("inv_freq")))
