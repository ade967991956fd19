"""Writes real models in other formats, and tiny random models of other architectures."""

import copy
import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from benchmarks.workloads import SMALL
from modules.hub.locating import locate

NamedTensor = tuple[str, NDArray[Any]]

ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}


def model_metadata(config: Mapping[str, Any], architecture: str) -> dict[str, Any]:
    """Returns a model's metadata as llama.cpp's converter writes it."""
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    kinds = config.get("layer_types") or ["full_attention"] * config["num_hidden_layers"]
    names = {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.key_length": "head_dim",
        "attention.value_length": "head_dim",
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
        "shortconv.l_cache": "conv_L_cache",
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
        **({"attention.sliding_window": "sliding_window"} if "gemma" in architecture else {}),
    }
    floats = {
        "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps") or config["norm_eps"],
        "rope.freq_base": rope["rope_theta"],
        "rope.scaling.factor": rope.get("factor"),
        "attention.scale": config.get("attention_multiplier"),
        "embedding_scale": config.get("embedding_multiplier"),
        "residual_scale": config.get("residual_multiplier"),
        "logit_scale": config.get("logits_scaling"),
        **{name: config.get(name) for name in ("attn_logit_softcapping", "final_logit_softcapping")},
    }
    delta_net = architecture == "qwen35" and {
        "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        "attention.recurrent_layers": [kind == "linear_attention" for kind in kinds],
        "rope.dimension_sections": [*rope.get("mrope_section", (11, 11, 10)), 0],
    }
    return {
        **(delta_net or {}),
        **{key: config.get(name) for key, name in names.items()},
        **{key: value and float(value) for key, value in floats.items()},
        "attention.head_count_kv": [config["num_key_value_heads"] * (kind != "conv") for kind in kinds],
        "rope.dimension_count": int(config["head_dim"] * rope.get("partial_rotary_factor", 1)),
        "rope.scaling.type": rope["rope_type"] if rope["rope_type"] in ("linear", "yarn") else None,
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
    }


def qwen35_tensor(names: Any, name: str, values: NDArray[np.float32], config: Mapping[str, Any]) -> NamedTensor:
    """Converts a Qwen3.5 tensor to the name and form that llama.cpp expects.

    The value heads are interleaved across the key heads, 1 is added to the norms, and `A_log` becomes the decay.
    """
    keys, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    order = np.arange(heads).reshape(keys, -1).T.ravel()
    channels = (order[:, None] * config["linear_value_head_dim"] + np.arange(config["linear_value_head_dim"])).ravel()
    if re.search("in_proj_qkv|conv1d|in_proj_z", name):
        first = len(values) - len(channels)
        values = np.concatenate([values[:first], values[first + channels]])
    elif re.search("in_proj_[ab]|A_log|dt_bias", name):
        values = -np.exp(values[order]) if "A_log" in name else values[order]
    elif "out_proj" in name:
        values = values[:, channels]
    elif "norm" in name and "linear_attn" not in name:
        values = values + 1
    return names.get_name(name.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias")), values


def _tensors(folder: Path, config: Mapping[str, Any], architecture: str) -> Iterator[NamedTensor]:
    names: Any = gguf.get_tensor_name_map(ARCHITECTURES[architecture], config["num_hidden_layers"])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for name, tensor in model.named_parameters():
        values, block = tensor.detach().numpy().squeeze(), ".".join(["blk", *name.split(".")[2:3]])
        if architecture in ("llama", "granite", "granitemoe", "smollm3") and re.search("[qk]_proj", name):
            # llama.cpp's RoPE rotates adjacent pairs, so the two halves of each head are interleaved.
            values = values.reshape(-1, 2, 32, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        if architecture == "qwen35":
            yield qwen35_tensor(names, name, values, config)
        elif values.ndim == 3:
            roles = ("gate", "up") if re.search("gate_up|input_linear", name) else ("down",)
            yield from zip(
                (f"{block}.ffn_{r}_exps.weight" for r in roles), np.split(values, len(roles), 1), strict=True
            )
        elif re.search(r"mlp\.gate\.|router", name):
            yield f"{block}.ffn_gate_inp.weight", values
        else:
            yield names.get_name(name, (".weight", ".bias")), values + ("gemma" in architecture and "norm" in name)
    for length in ("short", "long"):
        if factors := config["rope_parameters"].get(f"{length}_factor"):
            yield f"rope_factors_{length}.weight", np.array(factors, np.float32)


def vocabulary_metadata(folder: Path) -> dict[str, Any]:
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    pieces = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    added = {entry["content"] for entry in tokenizer["added_tokens"]}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": pieces,
        "tokenizer.ggml.token_type": [3 if piece in added else 1 for piece in pieces],
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": json.loads((folder / "tokenizer_config.json").read_text())["chat_template"],
    }


def write_raw_gguf(
    path: Path, architecture: str, metadata: Mapping[str, Any], tensors: Iterable[NamedTensor] = (), kind: str = "F32"
) -> Path:
    writer, types = gguf.GGUFWriter(path, architecture), gguf.GGUFValueType
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, types.UINT32 if type(value) is int else types.get_type(value))
    for name, values in tensors:
        own = gguf.GGMLQuantizationType[
            "F32" if values.ndim == 1 or re.search(r"gate_inp|conv\.conv|conv1d", name) else kind
        ]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_gguf(path: Path, folder: Path, kind: str = "F32", changes: Mapping[str, Any] | tuple[()] = ()) -> Path:
    config = transformers.AutoConfig.from_pretrained(folder).to_dict()
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    name = re.sub("mi[sx]tral", "llama", config["model_type"].removesuffix("_text"))
    architecture = name if name in ARCHITECTURES else name.replace("_", "")
    metadata = {f"{architecture}.{key}": value for key, value in model_metadata(config, architecture).items()}
    metadata |= {"general.sampling.temp": 0.7, "general.sampling.penalty_repeat": 1.05}
    metadata |= vocabulary_metadata(folder) | dict(changes)
    return write_raw_gguf(path, architecture, metadata, _tensors(folder, config, architecture), kind)


def write_tiny(folder: Path, model_type: str, **changes: Any) -> Path:
    sizes = {"vocab_size": 49152, "hidden_size": 128, "num_hidden_layers": 2, "initializer_range": 0.08}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "intermediate_size": 192}
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(sizes | tokens | heads | changes))
    torch.manual_seed(0)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    model = auto.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or "norm" in name:  # These start as 0 or 1, which would hide a mix-up.
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return copy_tokenizer(folder)


def copy_tokenizer(folder: Path) -> Path:
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(locate(SMALL) / name, folder)
    return folder
