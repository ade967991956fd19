"""Writes tiny random models that differ from real ones only in their sizes."""

import json
import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors.torch
import torch
import transformers

from benchmarks.support.models import copy_tokenizer
from benchmarks.support.random_weights import (
    checkpoint_shapes,
    random_tensor,
    text_model_config,
    text_prefix,
    unused_shapes,
)
from benchmarks.support.real_configs import Config, resized_config


def _sizes(layers: int, heads: int, kv_heads: int, **others: int) -> Config:
    counts = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"hidden_size": 256} | counts | others


_QWEN_EXPERTS = _sizes(4, 8, 1, linear_num_key_heads=2, linear_num_value_heads=4, num_experts=16)
_QWEN_EXPERTS |= {"num_experts_per_tok": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 128}
_GEMMA = {"head_dim": 64, "global_head_dim": 128, "sliding_window": 100, "intermediate_size": 192}
_SMALL_GEMMA = _GEMMA | {"hidden_size_per_layer_input": 64}
_GEMMA_EXPERTS = {"num_experts": 16, "top_k_experts": 4, "moe_intermediate_size": 64}
_GLM = {"q_lora_rank": 192, "kv_lora_rank": 128, "n_routed_experts": 16, "moe_intermediate_size": 64}
_LFM2 = _sizes(6, 4, 2, num_heads=4, block_dim=256, conv_dim=256, block_ff_dim=640)
_GRANITE_EXPERTS = {"num_local_experts": 16, "intermediate_size": 64, "shared_intermediate_size": 128}
_NEMOTRON_EXPERTS = {"n_routed_experts": 16, "moe_intermediate_size": 96, "moe_shared_expert_intermediate_size": 192}
_SIZES = {
    "qwen3.5-2b": _sizes(4, 4, 1, intermediate_size=512, linear_num_key_heads=2, linear_num_value_heads=2),
    "qwen3.5-35b-a3b": _QWEN_EXPERTS,
    "qwen3.6-35b-a3b": _QWEN_EXPERTS,
    "gemma-4-e2b": _sizes(15, 8, 1, num_kv_shared_layers=5, **_SMALL_GEMMA),
    "gemma-4-e4b": _sizes(12, 8, 2, num_kv_shared_layers=6, **_SMALL_GEMMA),
    "gemma-4-12b": _sizes(6, 4, 2, **_GEMMA),
    "gemma-4-26b-a4b": _sizes(6, 8, 4, num_global_key_value_heads=1, **_GEMMA, **_GEMMA_EXPERTS),
    "gemma-4-31b": _sizes(6, 16, 8, num_global_key_value_heads=2, **_GEMMA),
    "gpt-oss-20b": _sizes(2, 16, 2, intermediate_size=192, num_local_experts=8, sliding_window=100),
    "glm-4.7-flash": _sizes(3, 5, 5, intermediate_size=512, **_GLM),
    "lfm2-1.2b": _LFM2 | {"conv_dim_out": 256},
    "lfm2.5-1.2b": _LFM2 | {"intermediate_size": 640},
    "lfm2-8b-a1b": _sizes(7, 4, 1, intermediate_size=512, num_experts=8, moe_intermediate_size=128),
    "granite-4.0-h-micro": _sizes(10, 4, 2, mamba_n_heads=8, intermediate_size=512, shared_intermediate_size=512),
    "granite-4.0-h-tiny": _sizes(10, 2, 1, mamba_n_heads=8, **_GRANITE_EXPERTS),
    "nemotron-3-nano-30b-a3b": _sizes(
        7, 8, 2, mamba_num_heads=6, n_groups=2, intermediate_size=96, **_NEMOTRON_EXPERTS
    ),
    "nemotron-3-nano-4b": _sizes(14, 5, 1, mamba_num_heads=8, n_groups=2, intermediate_size=512),
    "ministral-3-3b": _sizes(2, 8, 2, intermediate_size=512),
    "smollm3-3b": _sizes(4, 4, 2, intermediate_size=512),
}


def _mxfp4_experts(name: str, weights: torch.Tensor, is_packed: bool) -> dict[str, torch.Tensor]:
    """Rounds gpt-oss's experts to MXFP4, and returns them as its checkpoint packs them, or as floats."""
    rows, kind = np.ascontiguousarray(weights.mT.numpy()), gguf.GGMLQuantizationType.MXFP4
    rounded = gguf.quantize(rows, kind)
    if not is_packed:
        return {name: torch.from_numpy(gguf.dequantize(rounded, kind)).mT.bfloat16()}
    blocks = torch.from_numpy(rounded).unflatten(-1, (-1, 17))
    # A byte of a GGUF block holds values 16 apart, and a byte of the checkpoint holds neighbours.
    codes = torch.cat([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], -1)
    return {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": blocks[..., 0]}


def write_shrunk(folder: Path, name: str, *, as_published: bool = True, **changes: Any) -> Path:
    """Writes a tiny model of one of the real configurations, with these changes to its text model.

    Without `as_published`, the model computes the same but is stored as a fine-tune would be: gpt-oss's experts are
    floats, and the tensors that no forward pass reads are absent.
    """
    config = resized_config(name, **_SIZES[name] | changes)
    shapes = checkpoint_shapes(config)
    if as_published:
        shapes |= unused_shapes(config, shapes)
    else:
        config.pop("quantization_config", None)
    tensors: dict[str, torch.Tensor] = {}
    for tensor_name, shape in shapes.items():
        values = random_tensor(config, tensor_name, shape, noise=0.2)
        if config["model_type"] == "gpt_oss" and tensor_name.endswith("_proj"):
            tensors |= _mxfp4_experts(tensor_name, values, as_published)
        else:
            is_router_bias = tensor_name.endswith(("e_score_correction_bias", "expert_bias"))
            tensors[tensor_name] = values if is_router_bias else values.bfloat16()
    folder.mkdir(parents=True, exist_ok=True)
    contiguous = {tensor_name: values.contiguous() for tensor_name, values in tensors.items()}
    safetensors.torch.save_file(contiguous, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    return copy_tokenizer(folder)


def load_reference(folder: Path) -> Any:
    """Loads the text model of a folder that `write_shrunk` wrote into transformers, in 32-bit floats."""
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    options: dict[str, Any] = {"config": text_model_config(config), "dtype": torch.float32}
    if "text_config" in config:
        options["key_mapping"] = {f"^{re.escape(text_prefix(config))}": "model."}
    if "quantization_config" in config:
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    if report["missing_keys"]:
        raise ValueError(f"{folder} lacks the tensors {sorted(report['missing_keys'])}")
    return model.float()
