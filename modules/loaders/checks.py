"""What a model's files say without being loaded: which loader they need, and whether they are whole."""

from pathlib import Path

from modules.errors import LoadError
from modules.hub import locating
from modules.loaders.options import LoadOptions
from modules.models.gguf.header import read_tensors
from modules.models.model_files import read_json, tensor_shapes, weight_file_bytes, weight_files


def loader_for(path: Path) -> str:
    if path.is_file():
        return "gguf"
    quantization = read_json(path / "config.json").get("quantization_config")
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    weights = weight_files(path)
    is_exl2 = method == "exl2" or bool(weights and weights[0].name.startswith("output"))
    return "exllamav2" if is_exl2 or method == "gptq" or (path / "quantize_config.json").is_file() else "transformers"


def check_model(options: LoadOptions) -> tuple[Path, str]:
    """Returns the model's path and its kind of loader."""
    assert options.model is not None
    path = locating.locate(options.model, options.model_dir)
    kind = loader_for(path) if options.loader == "auto" else options.loader
    if (kind == "gguf") != path.is_file():
        raise LoadError(f"The {kind} loader cannot read {path}; leave --loader out.")
    if kind != "transformers" and options.quantize not in ("auto", "none"):
        raise LoadError(f"--quantize {options.quantize} is for unquantised safetensors models, not for {path.name}.")
    if not weight_file_bytes(path):
        raise LoadError(f"{path} has no weights; download it again.")
    for file in weight_files(path):
        (read_tensors if kind == "gguf" else tensor_shapes)(file)
    return path, kind
