"""The strategies for running a loaded transformers model, fastest first, and the search for one that passes a trial."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from modules.errors import LoadError
from modules.loaders.contract import Loader, ModelInfo
from modules.loaders.planning.plan import LoaderName
from modules.loaders.torch_common.base import is_out_of_memory
from modules.loaders.torch_common.forward import Forward, ModuleForward, may_be_packed
from modules.loaders.torch_common.packed import PackedLoader
from modules.loaders.torch_common.trial import LONG, Trial
from modules.loaders.transformers.sequential import SequentialLoader
from modules.loaders.transformers.t5 import T5Loader
from modules.models.spec import ModelSpec

logger = logging.getLogger(__name__)

_NO_MEMORY = "it ran out of memory"


class Strategy(NamedTuple):
    name: str
    build: Callable[[ModelInfo], Loader]


def run_by(info: ModelInfo, strategy: str) -> ModelInfo:
    return dataclasses.replace(info, method=f"{info.method}, {strategy}")


def _first_that_agrees(module: Any, strategies: Iterable[Strategy], info: ModelInfo, trial: Trial) -> Loader | str:
    """Returns the first loader that passes the trial, or else what was wrong with the last."""
    attention = module.config._attn_implementation  # noqa: SLF001 (transformers has no other way to ask)
    problem: str | None = None
    for strategy, build in strategies:
        try:
            loader = build(run_by(info, strategy))
            problem = trial.difference(loader)
        except Exception as error:
            problem = _NO_MEMORY if is_out_of_memory(error) else f"{type(error).__name__}: {error}"
        if problem is None:
            return loader
        logger.warning("Not using %s, because %s", strategy, problem)
        module.set_attn_implementation(attention)
    return str(problem)


def plain_loader(
    module: Any, info: ModelInfo, tolerance: float, fused: Loader | None = None, has_packed_weights: bool = False
) -> Loader:
    strategies = _plain_strategies(module, fused, has_packed_weights)
    found = _first_that_agrees(module, strategies, info, Trial(module, info, tolerance))
    if found == _NO_MEMORY:
        raise MemoryError
    if isinstance(found, str):
        raise LoadError(f"{info.name} does not give the same logits with a cache as without: {found}")
    return found


def _plain_strategies(module: Any, fused: Loader | None, has_packed_weights: bool) -> Iterator[Strategy]:
    if fused is not None:
        yield Strategy(LoaderName.FUSED_STEP, lambda _: fused)
    if has_packed_weights and module.config.model_type == "t5":
        yield Strategy("T5's layers in a packed batch", partial(T5Loader, module))
    if may_be_packed(module):
        yield Strategy(
            "transformers' modules in a packed batch", lambda info: PackedLoader(module, info, ModuleForward(module))
        )
    yield Strategy("transformers' modules, one sequence at a time", partial(SequentialLoader, module))
    yield Strategy(
        "transformers' modules, one token at a time", partial(SequentialLoader, module, one_token_a_pass=True)
    )


def gpu_loader(module: Any, info: ModelInfo, tolerance: float, spec: ModelSpec | None) -> Loader:
    """Returns the fastest GPU loader that works.

    Triton's attention, the fused layers and the CUDA graphs are each left out if they fail their trial.
    """
    try:
        from modules.loaders.triton.dense import DenseForward, fits_dense_forward
        from modules.loaders.triton.graphs import CudaCapture
        from modules.loaders.triton.loader import GpuLoader
    except ImportError as error:
        logger.warning("Not using the GPU step, because Triton is missing (%s); on Windows it is triton-windows", error)
        return plain_loader(module, info, tolerance)
    devices = {parameter.device for parameter in module.parameters()}
    dense = spec if spec and fits_dense_forward(spec) and len(devices) == 1 else None
    forwards: list[tuple[str, Callable[[], Forward]]] = []
    if dense:
        forwards.append(("fused layers", partial(DenseForward, module, dense, info.context_size)))
    if may_be_packed(module):
        forwards.append(("transformers' modules", partial(ModuleForward, module)))
    if not forwards:
        return plain_loader(module, info, tolerance)

    def strategy(kind: Any, attention: str, layers: str, forward: Callable[[], Forward]) -> Strategy:
        return Strategy(f"{layers} with {attention} attention", lambda own_info: kind(module, own_info, forward()))

    strategies = [strategy(GpuLoader, "Triton's", *each) for each in forwards]
    strategies += [strategy(PackedLoader, "torch's", *forwards[0])] if dense else []
    has_long_rope = bool(dense and any(rope.long_divisors for rope in dense.ropes))
    trial = Trial(module, info, tolerance, LONG, at_full_context=has_long_rope)
    found = _first_that_agrees(module, strategies, info, trial)
    if dense and isinstance(found, GpuLoader):
        found.use_graphs(CudaCapture(devices.pop()), trial)
    return plain_loader(module, info, tolerance) if isinstance(found, str) else found
