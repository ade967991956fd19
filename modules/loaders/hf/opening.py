"""Loads a transformers model, and finds the fastest way to run it that gives the right logits."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numba
import torch
import transformers

from modules.errors import LoadError
from modules.loaders.contract import Loader, ModelInfo
from modules.loaders.extras import import_extra
from modules.loaders.files import read_json
from modules.loaders.fused.linear import kernels_are_right
from modules.loaders.fused.loader import FusedLoader, fits_fused_step
from modules.loaders.hf import weights
from modules.loaders.hf.description import describe
from modules.loaders.hf.packed import PackedLoader, may_be_packed
from modules.loaders.hf.separate import SeparateLoader
from modules.loaders.hf.t5 import T5Loader
from modules.loaders.hf.trial import Trial
from modules.loaders.options import LoadOptions
from modules.native import cpu

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Form:
    """The form that the weights take."""

    name: str
    bytes_per_weight: float
    tolerance: float  # one input that rounds the other way moves int8's logits as far as int8 itself does
    packed: bool = False


_INT8 = _Form("int8", 1.1, 0.1, packed=True)
_EXACT = _Form("32-bit floats", 2, 1e-3, packed=True)
_FLOAT32 = _Form("32-bit floats", 4, 1e-3)
_HALF = _Form("half precision", 2, 0.05)
_NF4 = _Form("nf4", 0.6, 0.05)
_AS_STORED = _Form("its own quantisation", 0, 0.05)


def open_transformers(folder: Path, options: LoadOptions) -> Loader:
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(options.thread_count)
    numba.set_num_threads(min(options.thread_count, numba.config.NUMBA_NUM_THREADS))
    config = _read_config(folder, options)
    checkpoint = weights.Checkpoint(folder)
    device = _device(options)
    form = _choose_form(config, device, options)
    try:
        try:
            return _open(folder, config, checkpoint, device, form, options)
        except (AttributeError, TypeError) as error:  # a module that reaches into its layers' weights
            if not form.packed:
                raise
            if options.quantize == "int8":
                raise LoadError(
                    f"{options.model} cannot run with int8 layers ({error}); use --quantize none."
                ) from None
            logger.warning("This architecture cannot run on Tiller's kernels (%s); using torch's", error)
        return _open(folder, config, checkpoint, device, _FLOAT32, options)
    except torch.OutOfMemoryError:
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
    if options.device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if options.device != "cpu" and int(options.device.partition(":")[2] or 0) >= torch.cuda.device_count():
        raise LoadError(f"--device {options.device}: torch finds {torch.cuda.device_count()} CUDA devices.")
    return options.device


def _choose_form(config: Any, device: str, options: LoadOptions) -> _Form:
    if getattr(config, "quantization_config", None):
        if options.quantize not in ("auto", "none"):
            raise LoadError(f"{options.model} is quantised already; leave --quantize out.")
        return _AS_STORED
    if options.quantize == "nf4":
        return _NF4
    if device != "cpu":
        if options.quantize == "int8":
            raise LoadError("--quantize int8 runs on the CPU. Add --device cpu, or use --quantize nf4 on the GPU.")
        return _HALF
    if options.quantize == "int8":
        if not ((cpu.AVX2 or cpu.ARM) and kernels_are_right()):
            raise LoadError("The int8 kernels need AVX2 or ARM, and do not work on this CPU; use --quantize none.")
        return _INT8
    if not cpu.AVX2:
        return _FLOAT32
    if not kernels_are_right():
        logger.warning("Tiller's kernels give wrong results on this CPU; using torch's")
        return _FLOAT32
    return _INT8 if options.quantize == "auto" and not config.is_encoder_decoder else _EXACT


def _check_memory(form: _Form, checkpoint: weights.Checkpoint, device: str, options: LoadOptions) -> None:
    as_stored = form in (_AS_STORED, _EXACT)
    needed = checkpoint.file_bytes if as_stored else checkpoint.parameters * form.bytes_per_weight
    smaller = "--quantize int8, " if device == "cpu" else "--quantize nf4, "
    advice = f"{'' if form in (_INT8, _NF4, _AS_STORED) else smaller}a GGUF file or a smaller model"
    devices = [device] if ":" in device else range(torch.cuda.device_count())
    free_on_gpus = None if device == "cpu" else sum(torch.cuda.mem_get_info(each)[0] for each in devices)
    options.check_memory(needed, f"in {form.name}", advice, free_on_gpus)


def _open(
    folder: Path, config: Any, checkpoint: weights.Checkpoint, device: str, form: _Form, options: LoadOptions
) -> Loader:
    _check_memory(form, checkpoint, device, options)
    model_class = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    module = None
    if form.packed and not options.lora:
        module = weights.stream_packed(model_class, config, checkpoint, form is _INT8, options.trust_remote_code)
    if module is None:
        module = _from_pretrained(model_class, folder, device, form, options)
        if form.packed:
            weights.pack_linears(module, form is _INT8)
    info = describe(folder, config, options, f"{form.name} on {'the CPU' if device == 'cpu' else device}")
    trial = Trial(module, info, form.tolerance)
    attention = module.config._attn_implementation  # noqa: SLF001 (transformers has no other way to ask)
    for way, build in _ways(module, form):
        try:
            loader = build(module, dataclasses.replace(info, method=f"{info.method}, {way}"), options)
            problem = trial.difference(loader)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        if problem is None:
            return loader
        logger.warning("Not using %s, because %s", way, problem)
        module.set_attn_implementation(attention)
    raise LoadError(f"{options.model} does not give the same logits with a cache as without: {problem}")


def _ways(module: Any, form: _Form) -> Iterator[tuple[str, Callable[[Any, ModelInfo, LoadOptions], Loader]]]:
    if form.packed and fits_fused_step(module.config):
        yield "the fused step", FusedLoader
    if form.packed and module.config.model_type == "t5":
        yield "T5's layers in a packed batch", T5Loader
    if may_be_packed(module):
        yield "transformers' modules in a packed batch", PackedLoader
    yield "transformers' modules, one sequence at a time", SeparateLoader
    yield "transformers' modules, one token at a time", partial(SeparateLoader, one_token_a_pass=True)


def _from_pretrained(model_class: Any, folder: Path, device: str, form: _Form, options: LoadOptions) -> Any:
    peft = import_extra("lora") if options.lora else None
    dtype = torch.float32
    arguments: dict[str, Any] = {"device_map": "auto" if device == "cuda" else {"": device}}
    if device != "cpu":
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if form is _NF4 or "bitsandbytes" in str(read_json(folder / "config.json").get("quantization_config")):
        import_extra("nf4")
    if form is _NF4:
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
        module = adapted.get_base_model() if form in (_NF4, _AS_STORED) else adapted.merge_and_unload()
    return module.eval()
