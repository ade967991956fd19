"""Assembles the loader of the fused step, whether from a GGUF file, a checkpoint or a saved start."""

from collections import Counter
from dataclasses import replace

import numpy as np

from modules.kernels.matmul import Floats
from modules.kernels.packed_weights import PackedWeights
from modules.loaders.contract import ModelInfo
from modules.loaders.cpu import quick_start
from modules.loaders.cpu.loader import FusedLoader
from modules.loaders.cpu.model import FusedModel
from modules.loaders.planning.plan import GgufDescription, Plan, SavedPlan
from modules.loaders.precision import INT8
from modules.models.rope import cos_sin_tables
from modules.models.spec import ModelSpec
from modules.models.tensors import FileSource


def assemble(plan: Plan, spec: ModelSpec, weights: PackedWeights, cos_sin: Floats, info: ModelInfo) -> FusedLoader:
    with weights.packing():
        model = FusedModel(spec, weights, plan.cache_kind, info.context_size)
    return FusedLoader(model, cos_sin, info, plan.threads)


def packed_weights(plan: Plan, source: FileSource) -> PackedWeights:
    return quick_start.packed_weights(plan.files.path, source, plan.precision is INT8, plan.threads, plan.cache_kind)


def from_saved(plan: SavedPlan) -> FusedLoader:
    saved = plan.saved
    info = replace(saved.info, name=plan.files.name, context_size=plan.context_size)
    return assemble(plan, saved.spec, packed_weights(plan, saved.source), saved.cos_sin, info)


def from_gguf(plan: Plan, description: GgufDescription) -> FusedLoader:
    spec, source, vocabulary, _ = description
    sizes = Counter[str]()
    for place in source.places.values():
        sizes[place.kind] += place.size
    method = f"GGUF, mostly {sizes.most_common(1)[0][0]}, on the CPU, {plan.loader}"
    info = ModelInfo(plan.files.name, method, vocabulary, plan.context_size)
    if plan.is_paged:
        weights = quick_start.paged_weights(
            plan.files.path,
            source,
            plan.threads,
            lambda each: FusedModel(spec, each, plan.cache_kind, plan.context_size),
        )
    else:
        weights = packed_weights(plan, source)
    return assemble(plan, spec, weights, cos_sin_tables(spec, plan.context_size, np), info)
