"""How much memory a model will take, from its files alone."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from modules.hardware.gpus import Card, DriverError, find_cards
from modules.hub.locating import locate
from modules.loaders.devices import wants_gpu
from modules.loaders.llama_cpp.footprint import read_footprint
from modules.loaders.llama_cpp.gpus import Gpu
from modules.loaders.llama_cpp.plan import Plan, draft_bytes, encoder_bytes, make_plan, most_slots
from modules.loaders.options import LoadOptions
from modules.loaders.precision import (
    AS_STORED,
    BFLOAT16_CAPABILITY,
    EXACT,
    FLOAT32,
    HALF,
    INT8,
    NF4,
    Precision,
    overflows_in_float16,
)
from modules.models.config_json import spec_from_config
from modules.models.model_files import NOT_TEXT, Shape, read_json, tensor_shapes, weight_file_bytes, weight_files
from modules.models.sizes import KvShape, trained_length

_RUNTIME_BYTES = 0.6e9
TOO_LARGE = "It does not fit in the memory that is free now."


def weight_bytes(folder: Path, precision: Precision, in_float32: bool = True) -> float:
    """The most that the weights take while they load."""
    config, file_bytes = read_json(folder / "config.json"), weight_file_bytes(folder)
    shapes = {name: shape for file in weight_files(folder) for name, shape in tensor_shapes(file).items()}
    stored_bytes = 2 if "16" in str(config.get("dtype") or config.get("torch_dtype")) else 4
    if precision is AS_STORED:
        return file_bytes
    packed = stored_bytes if precision is EXACT else precision.bytes_per_weight
    if not shapes:
        return file_bytes / stored_bytes * (4 if precision.packed else packed)
    spec = spec_from_config(config) if precision.packed else None
    return _bytes_of(shapes, precision, packed, 4 if in_float32 else 2, spec is not None)


def _bytes_of(shapes: Mapping[str, Shape], precision: Precision, packed: float, unpacked: int, is_fused: bool) -> float:
    """Outside the fused step experts are not packed, and transformers has to stack those that are stored apart."""
    is_converted = precision.packed and any(".experts.0." in name for name in shapes)
    total = 0.0
    for name, shape in shapes.items():
        is_linear = is_fused or (len(shape) == 2 and ".experts." not in name and not is_converted)
        is_linear &= not (precision is NF4 and re.search("embed|lm_head|wte", name))  # bitsandbytes leaves those
        is_read = not (precision.packed and NOT_TEXT.search(name))
        total += math.prod(shape) * is_read * (packed if is_linear else unpacked)
    return total


def _cards(options: LoadOptions) -> list[Card]:
    """Those with memory of their own that the model would use."""
    try:
        cards = [card for card in find_cards() if card.total_bytes]
    except DriverError:
        return []
    return cards if (index := options.device_index) is None else cards[index : index + 1]


def _gigabytes(count: float) -> str:
    return f"{math.ceil(count / 1e8) / 10} GB"


def _free_memory() -> str:
    return f"{psutil.virtual_memory().available / 1e9:.1f} GB is free now"


def _needs(model_bytes: float, context_bytes: float, draft: int, encoder: int) -> str:
    others = [name for name, size in (("draft model", draft), ("image encoder", encoder)) if size]
    cache = f"each full context adds up to {_gigabytes(context_bytes)}" if context_bytes else "the cache comes on top"
    along = f" with its {' and its '.join(others)}" if others else ""
    return f"Needs about {(model_bytes + draft + encoder + _RUNTIME_BYTES) / 1e9:.1f} GB{along}, and {cache}."


def memory_estimate(options: LoadOptions, llama_gpus: Callable[[], Sequence[Gpu]] = tuple) -> str:
    """`llama_gpus` is asked only for a GGUF file that would go to llama.cpp's GPUs."""
    assert options.model is not None
    path = locate(options.model, options.model_dir)
    if not path.is_file():
        return _for_folder(path, options)
    gpus = llama_gpus() if wants_gpu(path, options) else ()
    if gpus and (plan := make_plan(path, options, gpus)).gpu_layers:
        return _with_verdict(plan.cpu_bytes, _for_plan(plan))
    footprint, encoder = read_footprint(path, options.cache_element_bytes()), encoder_bytes(path, options)
    token_bytes = sum(footprint.token_bytes(in_windows) for in_windows in (False, True))
    context = token_bytes * options.context_size(footprint.trained_length)
    states = footprint.state_bytes * (most_slots(options) + 1)
    needs = f"{_needs(footprint.total_bytes + states, context, draft_bytes(options), encoder)} {_free_memory()}."
    idle = "No layer fits in the GPU memory that it may use, so it runs on the CPU. " * bool(gpus)
    return _with_verdict(footprint.total_bytes, idle + needs)


def _with_verdict(main_memory_bytes: float, text: str) -> str:
    return f"{TOO_LARGE} {text}" if main_memory_bytes > psutil.virtual_memory().available else text


def _for_plan(plan: Plan) -> str:
    encoder = f"the image encoder on the {'GPU' if plan.is_encoder_on_gpu else 'CPU'}"
    parts = [plan.placement, f"a cache of {plan.cache.tokens:,} tokens", *[encoder] * bool(plan.encoder_bytes)]
    parts += ["the draft model"] * bool(plan.draft_bytes)
    on_gpus, in_main = sum(gpu.free_bytes for gpu in plan.gpus), psutil.virtual_memory().available
    return (
        f"The plan: {'; '.join(parts)}. That takes {_gigabytes(sum(plan.gpu_bytes))} of GPU memory "
        f"({on_gpus / 1e9:.1f} free), and {_gigabytes(plan.cpu_bytes + _RUNTIME_BYTES)} of main memory "
        f"({in_main / 1e9:.1f} free)."
    )


def _for_folder(folder: Path, options: LoadOptions) -> str:
    config, on_gpu = read_json(folder / "config.json"), wants_gpu(folder, options)
    cards = _cards(options) if on_gpu else []
    is_widened = overflows_in_float16(config) and any(card.capability < BFLOAT16_CAPABILITY for card in cards)
    plain = FLOAT32 if is_widened else HALF if on_gpu else EXACT if options.quantize == "none" else INT8
    precision = NF4 if options.quantize == "nf4" else plain
    weights = weight_bytes(
        folder, AS_STORED if config.get("quantization_config") else precision, is_widened or not on_gpu
    )
    encoder = _encoder_bytes(folder) if precision.packed else 0  # otherwise it is among the weights
    token_bytes = KvShape.from_config(config).token_bytes(options.cache_element_bytes(precision.cache_element_bytes))
    context = token_bytes * options.context_size(trained) if (trained := trained_length(config)) else 0
    needs = _needs(weights, context, draft_bytes(options), encoder)
    if not cards:
        return _with_verdict(weights, f"{needs} {_free_memory()}.")
    free = sum(card.free_bytes for card in cards)
    return f"{needs} {free / 1e9:.1f} GB is free now on the {' and the '.join(card.name for card in cards)}."


def _encoder_bytes(folder: Path) -> int:
    """On a CPU it runs in 32-bit floats."""
    shapes = {name: shape for file in weight_files(folder) for name, shape in tensor_shapes(file).items()}
    return sum(4 * math.prod(shape) for name, shape in shapes.items() if NOT_TEXT.search(name))
