"""Loads a transformers model, and finds the fastest way to run it that gives the right logits."""

import gc
import logging
from functools import partial
from pathlib import Path
from typing import Any

import numba
import torch
import transformers

from modules.errors import LoadError
from modules.hardware.free_memory import check_memory
from modules.kernels.packing import PackedWeights
from modules.kernels.self_check import kernels_are_right
from modules.loaders.contract import Loader
from modules.loaders.cpu.loader import FusedLoader
from modules.loaders.cpu.model import FusedModel, fits_fused_step
from modules.loaders.cpu.quick_start import packed_weights
from modules.loaders.devices import torch_device
from modules.loaders.estimate import weight_bytes
from modules.loaders.extras import import_extra
from modules.loaders.options import LoadOptions
from modules.loaders.precision import AS_STORED, EXACT, FLOAT32, HALF, INT8, NF4, Precision, overflows_in_float16
from modules.loaders.transformers.base import PagedModuleLoader, has_bfloat16, is_out_of_memory
from modules.loaders.transformers.description import describe
from modules.loaders.transformers.strategies import FUSED_STEP, gpu_loader, plain_loader, run_by
from modules.loaders.transformers.trial import has_finite_logits
from modules.loaders.transformers.weights import build_packed, in_memory, pack_in_place
from modules.models.config_json import spec_from_config
from modules.models.model_files import read_json
from modules.models.rope import cos_sin_tables
from modules.models.spec import ModelSpec
from modules.models.tensor_names import MissingTensor, find_parts, unused_tensors
from modules.models.tensors import SafetensorsSource, TensorSource
from modules.native import cpu

logger = logging.getLogger(__name__)


class _Float16Overflow(Exception):
    """A model that was loaded in fp16 gave logits that are not finite."""


def open_transformers(folder: Path, options: LoadOptions) -> Loader:
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(options.thread_count)
    numba.set_num_threads(min(options.thread_count, numba.config.NUMBA_NUM_THREADS))
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans again for every new length
    config = _read_config(folder, options)
    source = SafetensorsSource(folder)
    device = _device(options)
    precision = _choose_precision(config, device, options)
    attempt = partial(_open, folder, config, source, device, options)
    try:
        try:
            return attempt(precision, _float_type(config, device, options))
        except _Float16Overflow:
            logger.warning("%s overflows in fp16, and this card has no bf16; using 32-bit floats", options.model)
        except (AttributeError, TypeError) as error:  # a module that reaches into its layers' weights
            if not precision.packed:
                raise
            if options.quantize == "int8":
                raise LoadError(
                    f"{options.model} cannot run with int8 layers ({error}); use --quantize none."
                ) from None
            logger.warning("This architecture cannot run on Tiller's kernels (%s); using torch's", error)
            precision = FLOAT32
        gc.collect()  # The memory check must not count the first attempt's weights as taken.
        torch.cuda.empty_cache()
        return attempt(precision, torch.float32)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        if device == "cpu":
            raise LoadError(f"{options.model} does not fit in memory. Try a GGUF file or a smaller model.") from None
        advice = "Try --quantize nf4, a GGUF file or a smaller model."
        raise LoadError(f"{options.model} does not fit on the GPU. {advice}") from None
    except ImportError as error:
        raise LoadError(f"{options.model} needs a package that is not installed: {error}") from None


def _read_config(folder: Path, options: LoadOptions) -> Any:
    stored = read_json(folder / "config.json")
    if stored.get("model_type") not in transformers.CONFIG_MAPPING:
        if "auto_map" not in stored:
            raise LoadError(f"transformers does not know {options.model}'s architecture, {stored.get('model_type')}.")
        if not options.trust_remote_code:
            raise LoadError(f"{options.model} comes with code of its own. If you trust it, add --trust-remote-code.")
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=options.trust_remote_code)


def _device(options: LoadOptions) -> str:
    device = torch_device(options)
    if device == "mps" and not torch.backends.mps.is_available():
        raise LoadError("--device mps: torch finds no Apple GPU.")
    if device.startswith("cuda") and (options.device_index or 0) >= torch.cuda.device_count():
        raise LoadError(f"--device {device}: torch finds {torch.cuda.device_count()} CUDA devices.")
    return device


def _choose_precision(config: Any, device: str, options: LoadOptions) -> Precision:
    if getattr(config, "quantization_config", None):
        if options.quantize not in ("auto", "none"):
            raise LoadError(f"{options.model} is quantised already; leave --quantize out.")
        return AS_STORED
    if options.quantize == "nf4":
        return NF4
    if device != "cpu":
        if options.quantize == "int8":
            raise LoadError("--quantize int8 runs on the CPU. Add --device cpu, or use --quantize nf4 on the GPU.")
        return HALF
    if options.quantize == "int8":
        if not ((cpu.AVX2 or cpu.ARM) and kernels_are_right()):
            raise LoadError("The int8 kernels need AVX2 or ARM, and do not work on this CPU; use --quantize none.")
        return INT8
    if not cpu.AVX2:
        return FLOAT32
    if not kernels_are_right():
        logger.warning("Tiller's kernels give wrong results on this CPU; using torch's")
        return FLOAT32
    return INT8 if options.quantize == "auto" and not config.is_encoder_decoder else EXACT


def _float_type(config: Any, device: str, options: LoadOptions) -> torch.dtype:
    """The type of the activations, and of the weights that are not quantised."""
    if device == "cpu":
        return torch.float32
    if device == "mps" or has_bfloat16(options.device_index):
        return torch.bfloat16
    return torch.float32 if overflows_in_float16(config.to_dict()) else torch.float16


def _check_memory(folder: Path, precision: Precision, dtype: torch.dtype, device: str, options: LoadOptions) -> None:
    needed = weight_bytes(folder, precision, dtype == torch.float32)
    smaller = "--quantize int8, " if device == "cpu" else "--quantize nf4, "
    advice = f"{'' if precision in (INT8, NF4, AS_STORED) else smaller}a GGUF file or a smaller model"
    devices = [device] if ":" in device else range(torch.cuda.device_count())
    free_on_gpus = sum(torch.cuda.mem_get_info(each)[0] for each in devices) if device.startswith("cuda") else None
    check_memory(options.model, needed, f"in {precision.name}", advice, free_on_gpus)


def _open(
    folder: Path,
    config: Any,
    source: SafetensorsSource,
    device: str,
    options: LoadOptions,
    precision: Precision,
    dtype: torch.dtype,
) -> Loader:
    precision = FLOAT32 if precision is HALF and dtype == torch.float32 else precision
    _check_memory(folder, precision, dtype, device, options)
    info = describe(folder, config, options, f"{precision.name} on {'the CPU' if device == 'cpu' else device}")
    convert = partial(_from_pretrained, _model_class(config), folder, device, precision, dtype, options)
    spec, fused = spec_from_config(read_json(folder / "config.json") | {"model_type": config.model_type}), None
    if device.startswith("cuda"):
        module = convert()
        if dtype == torch.float16 and not has_finite_logits(module, info):
            raise _Float16Overflow
        return _with_shifts(gpu_loader(module, info, precision.tolerance, spec), spec)
    if not precision.packed:
        return _with_shifts(plain_loader(convert(), info, precision.tolerance), spec)
    weights = None if options.lora else packed_weights(source, precision is INT8, options.thread_count)
    if spec is not None and fits_fused_step(spec):
        if weights is None or not _holds(source, spec):
            _check_memory(folder, FLOAT32, dtype, device, options)
            weights = PackedWeights(in_memory(convert()), precision is INT8, options.thread_count)
        untested = [*spec.unread, *unused_tensors(spec, weights.source)]
        model = FusedModel(spec, weights, options.cache_kind(precision.cache_kind), info.context_size)
        cos_sin = cos_sin_tables(spec, info.context_size, torch)
        fused = FusedLoader(model, cos_sin, run_by(info, FUSED_STEP), options.thread_count)
        if not untested:
            return fused
        logger.info("Trying the fused step against transformers, since no test covers %s", ", ".join(untested[:5]))
    text = getattr(config, "text_config", None)  # a model that also sees is built without its eyes
    built = text if type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else config
    module = build_packed(_model_class(built), built, weights, options.trust_remote_code) if weights else None
    if module is None:
        _check_memory(folder, FLOAT32, dtype, device, options)
        module = convert()
        pack_in_place(module, precision is INT8)
    is_rounded = fused is not None and options.cache_type != "auto"
    tolerance = (INT8 if is_rounded else precision).tolerance
    return _with_shifts(plain_loader(module, info, tolerance, fused, has_packed_weights=True), spec)


def _with_shifts(loader: Loader, spec: ModelSpec | None) -> Loader:
    if isinstance(loader, PagedModuleLoader) and spec is not None and not spec.unread:
        loader.allow_shifts(spec)
    return loader


def _holds(source: TensorSource, spec: ModelSpec) -> bool:
    try:
        find_parts(spec, source)
    except MissingTensor:
        return False
    return True


def _model_class(config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    only_sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and (
        type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    return transformers.AutoModelForImageTextToText if only_sees else transformers.AutoModelForCausalLM


def _from_pretrained(
    model_class: Any, folder: Path, device: str, precision: Precision, dtype: torch.dtype, options: LoadOptions
) -> Any:
    peft = import_extra("lora") if options.lora else None
    # By default transformers downloads native code from the hub at each load on a GPU, and runs it.
    arguments: dict[str, Any] = {"device_map": "auto" if device == "cuda" else {"": device}, "use_kernels": False}
    if precision is NF4 or "bitsandbytes" in str(read_json(folder / "config.json").get("quantization_config")):
        import_extra("nf4")
    if precision is NF4:
        arguments["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    module = model_class.from_pretrained(folder, dtype=dtype, trust_remote_code=options.trust_remote_code, **arguments)
    if peft is not None:
        try:
            adapted = peft.PeftModel.from_pretrained(module, options.lora)
        except (RuntimeError, ValueError) as error:
            raise LoadError(f"The adapter {options.lora} does not fit {options.model}: {str(error)[:300]}") from None
        # Merging into quantised weights would round most of the adapter away.
        module = adapted.get_base_model() if precision in (NF4, AS_STORED) else adapted.merge_and_unload()
    return module.eval()
