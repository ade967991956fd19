"""Puts a plan's memory into words, for the Model tab."""

import math
from collections.abc import Callable, Sequence

from modules.hardware.free_memory import free_bytes
from modules.loaders.llama_cpp.gpus import Gpu
from modules.loaders.llama_cpp.placement import GpuPlacement
from modules.loaders.options import LoadOptions
from modules.loaders.planning.files import find_files
from modules.loaders.planning.plan import RUNTIME_BYTES, TOO_LARGE, GgufPlan, MemoryNeeds
from modules.loaders.planning.planner import make_plan
from modules.loaders.planning.probe import Probe


def memory_estimate(options: LoadOptions, llama_gpus: Callable[[], Sequence[Gpu]] = tuple) -> str:
    """`llama_gpus` is asked only for a GGUF file that would go to llama.cpp."""
    plan = make_plan(find_files(options), options, Probe(llama_gpus))
    free = sum(card.free_bytes for card in plan.cards) if plan.cards else free_bytes()
    if isinstance(plan, GgufPlan) and plan.placement:
        needs = _placement_text(plan.placement, free)
    else:
        place = f" on the {' and the '.join(card.name for card in plan.cards)}" if plan.cards else ""
        needs = f"{_needs_text(plan.memory)} {free / 1e9:.1f} GB is free now{place}."
    # A GPU gets no "does not fit" warning, since the model that is loaded now may hold most of its memory.
    # A GGUF file's plan has the warning in its reason.
    verdict = TOO_LARGE if plan.memory.weights > free and not (plan.cards or isinstance(plan, GgufPlan)) else ""
    return " ".join(filter(None, (verdict, plan.reason, needs)))


def _gigabytes(count: float) -> str:
    return f"{math.ceil(count / 1e8) / 10} GB"


def _needs_text(memory: MemoryNeeds) -> str:
    companions = {"draft model": memory.draft_model, "image encoder": memory.image_encoder}
    total = memory.total - memory.context
    names = [name for name, size in companions.items() if size]
    along = f" with its {' and its '.join(names)}" if names else ""
    cache = f"each full context adds up to {_gigabytes(memory.context)}" if memory.context else "the cache comes on top"
    return f"Needs about {total / 1e9:.1f} GB{along}, and {cache}."


def _placement_text(placement: GpuPlacement, free_main_bytes: int) -> str:
    parts = [placement.summary, f"a cache of {placement.cache.tokens:,} tokens"]
    if placement.encoder_bytes:
        parts.append(f"the image encoder on the {'GPU' if placement.is_encoder_on_gpu else 'CPU'}")
    if placement.draft_bytes:
        parts.append("the draft model")
    return (
        f"The plan: {'; '.join(parts)}. That takes {_gigabytes(sum(placement.gpu_bytes))} of GPU memory "
        f"({sum(gpu.free_bytes for gpu in placement.gpus) / 1e9:.1f} free), and "
        f"{_gigabytes(placement.cpu_bytes + RUNTIME_BYTES)} of main memory ({free_main_bytes / 1e9:.1f} free)."
    )
