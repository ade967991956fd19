"""Builds the loader for a folder with a config.json, and falls back to 32-bit floats if its plan fails."""

import gc
import logging
from typing import Any

import numba
import torch
import transformers

from modules.errors import LoadError
from modules.kernels.packed_weights import PackedWeights
from modules.loaders.building import fused
from modules.loaders.building.memory_check import require_memory
from modules.loaders.building.strategies import gpu_loader, plain_loader, run_by
from modules.loaders.contract import Loader, ModelInfo
from modules.loaders.exllama import ExllamaLoader, import_exllama
from modules.loaders.planning.checkpoint import in_float32
from modules.loaders.planning.plan import CheckpointPlan, LoaderName
from modules.loaders.precision import INT8
from modules.loaders.torch_common.base import PagedModuleLoader, is_out_of_memory
from modules.loaders.torch_common.description import describe
from modules.loaders.torch_common.trial import has_finite_logits
from modules.loaders.transformers.pretrained import load_module, model_class, read_config
from modules.loaders.transformers.weights import build_packed, in_memory, pack_in_place
from modules.models.config_json import spec_from_config
from modules.models.model_files import read_json
from modules.models.rope import cos_sin_tables
from modules.models.spec import ModelSpec
from modules.models.tensor_names import MissingTensor, StoredTensors
from modules.models.tensors import SafetensorsSource, TensorSource

logger = logging.getLogger(__name__)


class _Float16Overflow(Exception):
    """A model that was loaded in fp16 gave logits that are not finite."""


def build_checkpoint(plan: CheckpointPlan) -> Loader:
    transformers.logging.set_verbosity_error()
    folder, name = plan.files.path, plan.files.name
    config = read_config(folder, name, plan.trust_remote_code)
    if plan.loader is LoaderName.EXLLAMA:
        info = run_by(_describe(plan, config), plan.loader)
        return ExllamaLoader(import_exllama(plan.threads), folder, info, plan.device_index)
    torch.set_num_threads(plan.threads)
    numba.set_num_threads(min(plan.threads, numba.config.NUMBA_NUM_THREADS))
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN's attention plans again for every new length.
    try:
        return _build_or_fall_back(plan, config)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        if plan.device == "cpu":
            raise LoadError(f"{name} does not fit in memory. Try a GGUF file or a smaller model.") from None
        advice = "Try --quantize nf4, a GGUF file or a smaller model."
        raise LoadError(f"{name} does not fit on the GPU. {advice}") from None
    except ImportError as error:
        raise LoadError(f"{name} needs a package that is not installed: {error}") from None


def _build_or_fall_back(plan: CheckpointPlan, config: Any) -> Loader:
    try:
        return _build(plan, config)
    except _Float16Overflow:
        logger.warning("%s overflows in fp16, and this card has no bf16; using 32-bit floats", plan.files.name)
    except (AttributeError, TypeError) as error:  # Some modules reach into their layers' weights.
        if not plan.precision.packed:
            raise
        if plan.is_precision_required:
            raise LoadError(f"{plan.files.name} cannot run with int8 layers ({error}); use --quantize none.") from None
        logger.warning("This architecture cannot run on Tiller's kernels (%s); using torch's", error)
    gc.collect()  # The memory check must not count the first attempt's weights as taken.
    torch.cuda.empty_cache()
    require_memory(fallback := in_float32(plan))
    return _build(fallback, config)


def _build(plan: CheckpointPlan, config: Any) -> Loader:
    info, tolerance = _describe(plan, config), plan.precision.tolerance
    spec = spec_from_config(read_json(plan.files.path / "config.json") | {"model_type": config.model_type})
    if plan.precision.packed:
        loader = _on_kernels(plan, config, spec, info)
    elif plan.device.startswith("cuda"):
        module = _load_module(plan, config)
        if plan.float_type == "float16" and not has_finite_logits(module, info):
            raise _Float16Overflow
        loader = gpu_loader(module, info, tolerance, spec)
    else:
        loader = plain_loader(_load_module(plan, config), info, tolerance)
    if isinstance(loader, PagedModuleLoader) and spec is not None and not spec.unread and spec.has_plain_keys:
        loader.allow_shifts(spec)
    return loader


def _on_kernels(plan: CheckpointPlan, config: Any, spec: ModelSpec | None, info: ModelInfo) -> Loader:
    """The fused step, or else transformers' modules with their linear layers packed for Tiller's kernels."""
    source, int8, fused_loader = SafetensorsSource(plan.files.path), plan.precision is INT8, None
    weights = None if plan.files.adapter else fused.packed_weights(plan, source)
    if plan.loader is LoaderName.FUSED_STEP and spec is not None:
        if weights is None or not _has_all_tensors(source, spec):
            weights = PackedWeights(in_memory(_load_for_packing(plan, config)), int8, plan.threads)
        cos_sin = cos_sin_tables(spec, info.context_size, torch)
        fused_loader = fused.assemble(plan, spec, weights, cos_sin, run_by(info, plan.loader))
        if not (untested := [*spec.unread, *fused_loader.fused.program.stored.unused]):
            return fused_loader
        logger.info("Trying the fused step against transformers, since no test covers %s", ", ".join(untested[:5]))
    text = getattr(config, "text_config", None)  # A vision model is built without its image encoder.
    built = text if type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else config
    module = build_packed(model_class(built), built, weights, plan.trust_remote_code) if weights else None
    if module is None:
        module = _load_for_packing(plan, config)
        pack_in_place(module, int8)
    has_rounded_cache = fused_loader is not None and plan.cache_type != "auto"
    tolerance = (INT8 if has_rounded_cache else plan.precision).tolerance
    return plain_loader(module, info, tolerance, fused_loader, has_packed_weights=True)


def _describe(plan: CheckpointPlan, config: Any) -> ModelInfo:
    return describe(plan.files.path, config, plan.files.name, plan.form, plan.context_size, plan.trust_remote_code)


def _load_module(plan: CheckpointPlan, config: Any) -> Any:
    files, dtype = plan.files, getattr(torch, plan.float_type)
    return load_module(config, files.path, files.adapter, plan.device, plan.precision, dtype, plan.trust_remote_code)


def _load_for_packing(plan: CheckpointPlan, config: Any) -> Any:
    """Weights that transformers has to convert, or to merge with an adapter, are first loaded whole as floats."""
    require_memory(in_floats := in_float32(plan))
    return _load_module(in_floats, config)


def _has_all_tensors(source: TensorSource, spec: ModelSpec) -> bool:
    try:
        StoredTensors(spec, source)
    except MissingTensor:
        return False
    return True
