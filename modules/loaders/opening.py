"""Chooses the model, if the user did not, and the loader for its files."""

from pathlib import Path

import psutil

from modules.errors import LoadError
from modules.loaders import files
from modules.loaders.contract import Loader
from modules.loaders.options import LoadOptions

_MEMORY_FOR_LARGER_DEFAULT = 12e9


def default_model(has_cuda: bool, memory_bytes: int) -> str:
    size = "1.7B" if has_cuda or memory_bytes >= _MEMORY_FOR_LARGER_DEFAULT else "360M"
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def loader_for(path: Path) -> str:
    if path.is_file():
        return "gguf"
    quantization = files.read_json(path / "config.json").get("quantization_config")
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    weights = files.weight_files(path)
    is_exl2 = method == "exl2" or bool(weights and weights[0].name.startswith("output"))
    return "exllamav2" if is_exl2 or method == "gptq" or (path / "quantize_config.json").is_file() else "transformers"


def open_model(options: LoadOptions) -> Loader:
    """Runs in the worker. Each loader is imported only when it is needed."""
    name = options.model
    if name is None:
        import torch

        name = default_model(options.device != "cpu" and torch.cuda.is_available(), psutil.virtual_memory().total)
    path = files.locate(name, options.model_dir)
    if options.lora:
        options = options.changed({"lora": str(files.locate(options.lora, options.model_dir))})
    options = options.changed({"model": Path(name).resolve().name if Path(name).expanduser().exists() else name})
    kind = loader_for(path) if options.loader == "auto" else options.loader
    if (kind == "gguf") != path.is_file():
        raise LoadError(f"The {kind} loader cannot read {path}; leave --loader out.")
    if kind != "transformers" and options.quantize not in ("auto", "none"):
        raise LoadError(f"--quantize {options.quantize} is for unquantised safetensors models, not for {path.name}.")
    if kind == "gguf":
        from modules.loaders.gguf.loader import GgufLoader

        return GgufLoader(path, options)
    if kind == "exllamav2":
        from modules.loaders.exllama import open_exllama

        return open_exllama(path, options)
    from modules.loaders.hf.opening import open_transformers

    return open_transformers(path, options)
