"""How much memory the weights of a safetensors model take, from its headers alone."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

from modules.loaders.precision import AS_STORED, EXACT, NF4, Precision
from modules.models.config_json import spec_from_config
from modules.models.model_files import NOT_TEXT, Shape, read_json, tensor_shapes, weight_file_bytes, weight_files


def weight_bytes(folder: Path, precision: Precision, in_float32: bool = True) -> float:
    """The most that the weights take while they load."""
    config, file_bytes = read_json(folder / "config.json"), weight_file_bytes(folder)
    shapes = _shapes(folder)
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
        # bitsandbytes does not quantise the embeddings or the head.
        is_linear &= not (precision is NF4 and re.search("embed|lm_head|wte", name))
        is_read = not (precision.packed and NOT_TEXT.search(name))
        is_read &= not (is_fused and "embed_tokens_per_layer" in name)  # The step leaves this table in its file.
        is_mxfp4 = name.endswith(("_blocks", "_scales"))  # These tensors' elements are bytes, which stay as they are.
        total += math.prod(shape) * is_read * (1 if is_mxfp4 else packed if is_linear else unpacked)
    return total


def image_encoder_bytes(folder: Path) -> int:
    """On a CPU an image encoder runs in 32-bit floats."""
    return sum(4 * math.prod(shape) for name, shape in _shapes(folder).items() if NOT_TEXT.search(name))


def _shapes(folder: Path) -> dict[str, Shape]:
    return {name: shape for file in weight_files(folder) for name, shape in tensor_shapes(file).items()}
