"""Starts a model again from what its first start left on disk, without torch, transformers or its headers."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from modules.hardware.free_memory import check_memory
from modules.kernels.packing import PackedWeights
from modules.kernels.tile_functions import tile_address
from modules.loaders.cpu.loader import FusedLoader
from modules.loaders.cpu.model import FusedModel
from modules.loaders.disk_cache import Entry
from modules.loaders.options import LoadOptions
from modules.models.model_files import weight_file_bytes, weight_files
from modules.models.tensors import FileSource
from modules.native import cpu

_SMALLEST_BYTES = 64 << 20  # less is packed in no time


def _weights_entry(source: FileSource, int8: bool) -> Entry:
    return Entry({place.path for place in source.places.values()}, "weights", int8, cpu.AVX512)


def _model_entry(path: Path, options: LoadOptions) -> Entry:
    files = {*weight_files(path), *(path.rglob("*.j*") if path.is_dir() else ()), *path.glob("*.model")}
    chosen = options.model_dump(include={"loader", "quantize", "ctx_size", "cache_type", "trust_remote_code"})
    return Entry(filter(Path.is_file, files), "model", chosen, cpu.AVX2, cpu.AVX512, cpu.VNNI)


def packed_weights(source: FileSource, int8: bool, threads: int) -> PackedWeights:
    return PackedWeights(source, int8, threads, _weights_entry(source, int8).load())


def save(loader: FusedLoader, path: Path, options: LoadOptions) -> None:
    fused, weights = loader.fused, loader.fused.weights
    if isinstance(weights.source, FileSource) and weight_file_bytes(path) >= _SMALLEST_BYTES:
        if weights.has_packed:
            _weights_entry(weights.source, weights.int8).store(weights.memory)
        size = sum(map(len, weights.memory.values()))
        model = fused.spec, weights.source, weights.int8, size, fused.cache_kind, loader.cos_sin, loader.info
        _model_entry(path, options).store(model)


def reopen(path: Path, options: LoadOptions) -> FusedLoader | None:
    """None unless it has been saved with these files and options."""
    if options.lora or (saved := _model_entry(path, options).load()) is None:
        return None
    spec, source, int8, size, cache_kind, cos_sin, info = saved
    check_memory(options.model, size, "as it is", "a smaller model")
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(_weights_entry(source, int8).load)
        tile_address(cache_kind)  # meanwhile, since Numba is slow to load its first kernel
    if (ready := reading.result()) is None:
        return None
    info = dataclasses.replace(info, name=options.model, context_size=options.context_size(info.context_size))
    fused = FusedModel(spec, PackedWeights(source, int8, options.thread_count, ready), cache_kind, info.context_size)
    return FusedLoader(fused, cos_sin, info, options.thread_count)
