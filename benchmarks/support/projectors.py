"""Writes a tiny vision model as a GGUF file and its mmproj file."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from benchmarks.support.models import NamedTensor, copy_tokenizer, write_gguf, write_raw_gguf
from benchmarks.support.pictures import ADDED_TOKENS


def _encoder(model: Any) -> Iterator[NamedTensor]:
    names: Any = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 3)
    for name, tensor in model.model.named_parameters():
        values = tensor.detach().numpy() + ("soft_emb_norm" in name)
        name = re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name).replace(
            "_weight", ".weight"
        )
        if name.endswith("patch_embed.proj.weight"):  # It is split into a tensor for each of two frames.
            yield from (("v.patch_embd.weight", values[:, :, 0]), ("v.patch_embd.weight.1", values[:, :, 1]))
        elif merger := re.search(r"merger\.(norm|linear_fc1|linear_fc2)(\..*)", name):
            yield {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}[merger[1]] + merger[2], values
        elif ".qkv." in name and model.config.model_type == "qwen2_vl":
            for letter, part in zip("qkv", np.split(values, 3), strict=True):
                yield names.get_name(name.replace("qkv", letter), (".weight", ".bias")), part
        elif not re.search(r"language_model|\.head\.", name):
            yield names.get_name(name, (".weight", ".bias")), values


def write_seeing_gguf(folder: Path, model: Any, processor: Any) -> Path:
    text, vision = model.config.text_config.to_dict(), model.config.vision_config
    architecture = model.config.model_type.replace("_", "")
    own = {
        "projection_dim": text["hidden_size"],
        "image_size": getattr(vision, "image_size", 672),
        "patch_size": vision.patch_size,
        "embedding_length": 32,
        "feed_forward_length": 128 if architecture == "qwen2vl" else 48,
        "block_count": 1 if architecture == "gemma3" else 2,
        "attention.head_count": 2,
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": list(processor.image_mean),
        "image_std": list(processor.image_std),
        "spatial_merge_size": 2 if architecture == "qwen35" else None,
        "projector.scale_factor": 2 if architecture == "gemma3" else None,
    }
    clip = {f"clip.vision.{key}": value for key, value in own.items()} | {"clip.has_vision_encoder": True}
    clip["clip.projector_type"] = {"qwen2vl": "qwen2vl_merger", "qwen35": "qwen3vl_merger"}.get(
        architecture, architecture
    )
    write_raw_gguf(
        folder / "mmproj-F32.gguf", "clip", clip | {"clip.use_gelu": architecture != "qwen2vl"}, _encoder(model)
    )
    with tempfile.TemporaryDirectory() as source:
        model.save_pretrained(source)
        return write_gguf(folder / "tiny.gguf", copy_tokenizer(Path(source), text["vocab_size"], ADDED_TOKENS))
