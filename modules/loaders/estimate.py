"""How much memory a model will take, from its files alone."""

import psutil

from modules.loaders import files
from modules.loaders.options import LoadOptions

_RUNTIME_BYTES = 0.7e9
_BYTES_A_WEIGHT = {"auto": 1.1, "int8": 1.1, "none": 4, "nf4": 0.6}  # on a CPU, and at most


def memory_estimate(options: LoadOptions) -> str:
    assert options.model is not None
    path = files.locate(options.model, options.model_dir)
    cache = "the cache comes on top"
    if path.is_file():
        weights = float(path.stat().st_size)
    else:
        config = files.read_json(path / "config.json")
        weights = sum(file.stat().st_size for file in files.weight_files(path) if file.is_file())
        if not config.get("quantization_config"):
            stored_bytes = 2 if "16" in str(config.get("dtype") or config.get("torch_dtype")) else 4
            weights *= _BYTES_A_WEIGHT[options.quantize] / stored_bytes
        names = (
            "num_hidden_layers",
            "hidden_size",
            "num_attention_heads",
            "num_key_value_heads",
            "max_position_embeddings",
        )
        sizes = [value for name in names if isinstance(value := config.get(name), int) and value > 0]
        if len(sizes) == len(names):
            layers, hidden, heads, kv_heads, trained = sizes
            token_bytes = 2 * layers * kv_heads * hidden // heads * (4 if options.quantize == "none" else 2)
            cache = f"each full context adds {token_bytes * options.context_size(trained) / 1e9:.1f} GB"
    free = psutil.virtual_memory().available
    return f"Needs up to {(weights + _RUNTIME_BYTES) / 1e9:.1f} GB, and {cache}. {free / 1e9:.1f} GB is free now."
