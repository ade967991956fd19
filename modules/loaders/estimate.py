"""How much memory a model will take, from its files alone."""

import psutil

from modules.loaders import files
from modules.loaders.options import LoadOptions
from modules.loaders.precision import FLOAT32, INT8, NF4
from modules.loaders.spec import KvShape

_RUNTIME_BYTES = 0.7e9


def memory_estimate(options: LoadOptions) -> str:
    assert options.model is not None
    path = files.locate(options.model, options.model_dir)
    cache = "the cache comes on top"
    if path.is_file():
        weights = float(path.stat().st_size)
    else:
        config = files.read_json(path / "config.json")
        precision = {"none": FLOAT32, "nf4": NF4}.get(options.quantize, INT8)  # on a CPU, and at most
        weights = sum(file.stat().st_size for file in files.weight_files(path) if file.is_file())
        if not config.get("quantization_config"):
            stored_bytes = 2 if "16" in str(config.get("dtype") or config.get("torch_dtype")) else 4
            weights *= precision.bytes_per_weight / stored_bytes
        token_bytes = KvShape.from_config(config).token_bytes(precision.cache_element_bytes)
        if token_bytes and isinstance(trained := config.get("max_position_embeddings"), int):
            cache = f"each full context adds {token_bytes * options.context_size(trained) / 1e9:.1f} GB"
    free = psutil.virtual_memory().available
    return f"Needs up to {(weights + _RUNTIME_BYTES) / 1e9:.1f} GB, and {cache}. {free / 1e9:.1f} GB is free now."
