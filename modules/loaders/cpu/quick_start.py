"""Keeps what a model's first start worked out, so that the next needs neither torch, transformers nor its headers."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from modules.kernels.matmul import Floats
from modules.kernels.packed_weights import PackedWeights
from modules.kernels.tile_functions import tile_address
from modules.loaders.contract import ModelInfo
from modules.loaders.cpu.loader import FusedLoader
from modules.loaders.disk_cache import Entry
from modules.models.model_files import weight_file_bytes, weight_files
from modules.models.spec import ModelSpec
from modules.models.tensors import FileSource
from modules.native import cpu

_SMALLEST_BYTES = 64 << 20  # A smaller model is packed in no time.


class SavedModel(NamedTuple):
    """What a quick start needs, except for the packed weights, which have an entry of their own."""

    spec: ModelSpec
    source: FileSource
    int8: bool
    packed_bytes: int
    cos_sin: Floats
    info: ModelInfo


def _weights_entry(source: FileSource, int8: bool) -> Entry:
    return Entry({place.path for place in source.places.values()}, "weights", int8, cpu.AVX512)


def _model_entry(path: Path, key: str) -> Entry:
    files = {*weight_files(path), *(path.rglob("*.j*") if path.is_dir() else ()), *path.glob("*.model")}
    return Entry(filter(Path.is_file, files), "model", key, cpu.AVX2, cpu.AVX512, cpu.VNNI)


def saved_model(path: Path, key: str) -> SavedModel | None:
    """Returns the saved model, or None if none was saved with these files and this key of load options."""
    saved: SavedModel | None = _model_entry(path, key).load()
    return saved


def packed_weights(source: FileSource, int8: bool, threads: int, cache_kind: str) -> PackedWeights:
    """Matrices that an earlier start has packed are read from the disk."""
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(_weights_entry(source, int8).load)
        tile_address(cache_kind)  # Numba is slow to load its first kernel, so that overlaps with the reading.
    return PackedWeights(source, int8, threads, reading.result())


def save(loader: FusedLoader, path: Path, key: str | None) -> None:
    """Saves the weights if any were packed anew, and with a key the rest of the model too."""
    spec, weights = loader.fused.spec, loader.fused.weights
    if not isinstance(weights.source, FileSource) or weight_file_bytes(path) < _SMALLEST_BYTES:
        return
    if weights.has_packed:
        _weights_entry(weights.source, weights.int8).store(weights.memory)
    if key is not None:
        size = sum(map(len, weights.memory.values()))
        _model_entry(path, key).store(SavedModel(spec, weights.source, weights.int8, size, loader.cos_sin, loader.info))
