"""How many of a GGUF file's layers fit on the GPUs."""

import ctypes
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from modules.loaders.extras import import_extra
from modules.loaders.gguf.header import read_tensors
from modules.loaders.layout import weight_files
from modules.loaders.options import LoadOptions
from modules.loaders.spec import KvShape, gguf_trained_length

BATCH = 512  # llama.cpp aborts the process on a larger one
DEFAULT_CACHE_TOKENS = 4096  # it claims its whole cache at once, so the default is small
GPU, INTEGRATED_GPU = 1, 2  # ggml's kinds of device
_MARGIN = 1 << 30  # on each GPU, for llama.cpp's working memory and the driver's own


class Offload(NamedTuple):
    layers: int  # the last ones. The head counts as one.
    of: int


def fit_layers(path: Path, options: LoadOptions, free_bytes: Sequence[int]) -> Offload:
    """Each layer takes its share of the cache with it."""
    parts = [read_tensors(file) for file in weight_files(path)]
    metadata, places = parts[0][0], {name: place for _, own in parts for name, place in own.items()}
    sizes = Counter[int]()
    for name, place in places.items():
        if found := re.match(r"blk\.(\d+)\.", name):
            sizes[int(found[1])] += place.size
    token_bytes = KvShape.from_gguf(metadata).token_bytes(options.cache_element_bytes())
    tokens = max(2 * options.context_size(gguf_trained_length(metadata)), DEFAULT_CACHE_TOKENS)
    cache = max(tokens * token_bytes, (options.cache_size or 0) << 20) + BATCH * token_bytes
    head = places.get("output.weight") or places.get("token_embd.weight")
    needs = [head.size + 4 * BATCH * head.shape[0] if head else 0]
    needs += [sizes[layer] + cache // len(sizes) for layer in sorted(sizes, reverse=True)]
    layers = 0
    for free in free_bytes:
        while layers < len(needs) and needs[layers] <= free - _MARGIN:
            free, layers = free - needs[layers], layers + 1
    return Offload(layers, len(needs))


def free_bytes_of(kind: int) -> list[int]:
    """Of each of llama.cpp's devices of that kind, in its order."""
    folder, load = import_extra("gguf", "_ggml").libggml_base_path, import_extra("gguf", "_ctypes_extensions")
    registry, base = (load.load_shared_library(name, folder) for name in ("ggml", "ggml-base"))
    free, total, found = ctypes.c_size_t(), ctypes.c_size_t(), []
    device_at = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("ggml_backend_dev_get", registry))
    for index in range(registry.ggml_backend_dev_count()):
        device = ctypes.c_void_p(device_at(index))
        if base.ggml_backend_dev_type(device) == kind:
            base.ggml_backend_dev_memory(device, ctypes.byref(free), ctypes.byref(total))
            found.append(free.value)
    return found
