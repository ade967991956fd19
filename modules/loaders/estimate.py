"""How much memory a model will take, from its files alone."""

import math
from collections.abc import Mapping
from pathlib import Path

import psutil

from modules.loaders.cards import Card, DriverError, find_cards
from modules.loaders.config_json import spec_from_config
from modules.loaders.devices import wants_gpu
from modules.loaders.files import locate
from modules.loaders.gguf.header import read_metadata
from modules.loaders.gguf.offload import fit_layers
from modules.loaders.layout import NOT_TEXT, Shape, read_json, tensor_shapes, weight_file_bytes, weight_files
from modules.loaders.options import LoadOptions
from modules.loaders.precision import AS_STORED, EXACT, HALF, INT8, NF4, Precision
from modules.loaders.spec import KvShape, gguf_trained_length, trained_length

_RUNTIME_BYTES = 0.6e9


def weight_bytes(folder: Path, precision: Precision, on_cpu: bool = True) -> float:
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
    return _bytes_of(shapes, precision, packed, 4 if on_cpu else 2, spec is not None)


def _bytes_of(shapes: Mapping[str, Shape], precision: Precision, packed: float, unpacked: int, is_fused: bool) -> float:
    """Outside the fused step experts are not packed, and transformers has to stack those that are stored apart."""
    is_converted = precision.packed and any(".experts.0." in name for name in shapes)
    total = 0.0
    for name, shape in shapes.items():
        is_linear = is_fused or (len(shape) == 2 and ".experts." not in name and not is_converted)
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


def memory_estimate(options: LoadOptions) -> str:
    assert options.model is not None
    path = locate(options.model, options.model_dir)
    on_gpu = wants_gpu(path, options)
    if path.is_file():
        metadata, weights = read_metadata(path), float(weight_file_bytes(path))
        kv, trained, element_bytes = KvShape.from_gguf(metadata), gguf_trained_length(metadata), 2
    else:
        config = read_json(path / "config.json")
        precision = (
            NF4 if options.quantize == "nf4" else HALF if on_gpu else EXACT if options.quantize == "none" else INT8
        )
        weights = weight_bytes(path, AS_STORED if config.get("quantization_config") else precision, not on_gpu)
        kv, trained, element_bytes = KvShape.from_config(config), trained_length(config), precision.cache_element_bytes
    token_bytes = kv.token_bytes(options.cache_element_bytes(element_bytes))
    cache = "the cache comes on top"
    if token_bytes and trained:
        cache = f"each full context adds up to {math.ceil(token_bytes * options.context_size(trained) / 1e8) / 10} GB"
    needs = f"Needs about {(weights + _RUNTIME_BYTES) / 1e9:.1f} GB, and {cache}."
    if not (cards := _cards(options) if on_gpu else []):
        return f"{needs} {psutil.virtual_memory().available / 1e9:.1f} GB is free now."
    free = [card.free_bytes for card in cards]
    needs += f" {sum(free) / 1e9:.1f} GB is free now on the {' and the '.join(card.name for card in cards)}"
    if not path.is_file():
        return f"{needs}."
    offload = fit_layers(path, options, free)
    return f"{needs}, which is room for {offload.layers} of its {offload.of} layers."
