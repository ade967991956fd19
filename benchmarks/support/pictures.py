"""Makes images and tiny random vision models."""

import base64
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageDraw
import torch
import transformers

from benchmarks.workloads import SMALL
from modules.chat.image_metadata import png_chunks, png_of
from modules.hub.locating import locate

_Colour = str | tuple[int, int, int]
_Config = dict[str, Any]
_Parts = tuple[_Config, _Config, _Config, Any]  # These are the text, vision and other settings, and the processor.

SEEING_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ADDED_TOKENS = ("<start_of_image>", "<end_of_image>", "<|vision_start|>", "<|vision_end|>", "<placeholder>")
PLACEHOLDER = 49152 + len(ADDED_TOKENS) - 1


def saved(picture: PIL.Image.Image, kind: str = "PNG", **options: Any) -> bytes:
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def disc(colour: _Colour, size: tuple[int, int] = (320, 240)) -> bytes:
    picture = PIL.Image.new("RGB", size, "white")
    PIL.ImageDraw.Draw(picture).circle((size[0] / 2, size[1] / 2), min(size) / 3, colour)
    return saved(picture)


def plain(colour: _Colour) -> bytes:
    return saved(PIL.Image.new("RGB", (8, 6), colour))


def noise(seed: int, size: tuple[int, int]) -> bytes:
    return saved(PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8)))


def claiming_size(width: int, height: int) -> bytes:
    """Returns a tiny PNG whose header claims this size."""
    head, *rest = png_chunks(plain("red"))
    return png_of([(b"IHDR", width.to_bytes(4) + height.to_bytes(4) + head[1][8:]), *rest])


def data_url(data: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(question: str, *images: bytes) -> list[dict[str, Any]]:
    parts = [{"type": "image_url", "image_url": {"url": data_url(each)}} for each in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


def with_one_tile(folder: Path) -> Path:
    """Links the real model into the folder, set to encode an image as one tile instead of 13 or more."""
    for file in locate(SEEING_MODEL).iterdir():
        (folder / file.name).symlink_to(file)
    config = json.loads((path := folder / "preprocessor_config.json").read_text())
    path.unlink()
    path.write_text(json.dumps(config | {"size": {"longest_edge": 512}}))
    return folder


def _qwen(model_type: str) -> _Parts:
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
    vision: _Config = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 128}
    vision |= {"patch_size": 14, "fullatt_block_indexes": [1]}
    text = {"rope_parameters": rope, "num_attention_heads": 2, "num_key_value_heads": 1}
    if model_type == "qwen2_vl":
        vision |= {"embed_dim": 32, "hidden_size": 128}
    elif model_type == "qwen3_vl":
        vision |= {"deepstack_visual_indexes": [0, 1]}
    elif model_type == "qwen3_5":
        text |= {"layer_types": ["linear_attention", "full_attention", "full_attention"]}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
        rope["partial_rotary_factor"] = text["partial_rotary_factor"] = 1.0
    return text, vision, {}, transformers.Qwen2VLImageProcessorPil()


def _gemma3(model_type: str) -> _Parts:
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 126, "patch_size": 7}
    text = {"sliding_window": 100, "num_hidden_layers": 6, "query_pre_attn_scalar": 64}
    processor = transformers.Gemma3ImageProcessorPil(size={"height": 126, "width": 126})
    return text, vision, {"mm_tokens_per_image": 81}, processor


def write_tiny_seeing(folder: Path, model_type: str) -> tuple[Any, Any]:
    text, vision, others, processor = (_gemma3 if model_type == "gemma3" else _qwen)(model_type)
    sizes = {"vocab_size": 49216, "hidden_size": 128, "num_hidden_layers": 3, "intermediate_size": 192, "head_dim": 64}
    usual = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.08, "eos_token_id": 2}
    parts = {"text_config": sizes | usual | text, "vision_config": vision | {"initializer_range": 0.2}}
    config = transformers.AutoConfig.for_model(model_type, **parts, **others)
    config.image_token_id = PLACEHOLDER
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or "norm" in name or "projection" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    tokenizer = transformers.AutoTokenizer.from_pretrained(locate(SMALL))
    tokenizer.add_tokens(list(ADDED_TOKENS), special_tokens=True)
    for part in (model, processor, tokenizer):
        part.save_pretrained(folder)
    return model.eval(), processor
