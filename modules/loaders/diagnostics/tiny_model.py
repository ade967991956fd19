"""A tiny Qwen3 with random weights, on which a back end can be tried without a download."""

import json
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from modules.loaders.batch import Batch, Feed
from modules.loaders.contract import CacheSize, Loader, Logits
from modules.loaders.options import LoadOptions

# This is a share of the logits' spread. Rounding to 8 bits moves them by up to 5%, and a wrong kernel by far more.
TOLERANCE = 0.15
_LAYERS, _HIDDEN, _MLP, _HEADS, _KV_HEADS, _HEAD_SIZE, _CONTEXT = 2, 256, 512, 4, 2, 64, 128
_PROMPT, _REPLY = 40, 4  # The trial has both, because prefill and decoding use different kernels.
_Q8_0 = gguf.GGMLQuantizationType.Q8_0


def _pieces() -> list[str]:
    """Every byte, one merged pair, and special tokens up to a round number. The last ends a text."""
    return [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", *(f"<|{number}|>" for number in range(63))]


def _weights() -> dict[str, NDArray[np.float32]]:
    """Returns random weights that Q8_0 holds exactly, so that both file formats give the same model."""
    queries, keys, random = _HEADS * _HEAD_SIZE, _KV_HEADS * _HEAD_SIZE, np.random.default_rng(0)
    in_layer = {
        "self_attn.q_proj": (queries, _HIDDEN),
        "self_attn.k_proj": (keys, _HIDDEN),
        "self_attn.v_proj": (keys, _HIDDEN),
        "self_attn.o_proj": (_HIDDEN, queries),
        "mlp.gate_proj": (_MLP, _HIDDEN),
        "mlp.up_proj": (_MLP, _HIDDEN),
        "mlp.down_proj": (_HIDDEN, _MLP),
        **dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (_HEAD_SIZE,)),
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (_HIDDEN,)),
    }
    shapes = {f"model.layers.{layer}.{name}": shape for layer in range(_LAYERS) for name, shape in in_layer.items()}
    shapes |= {"model.norm": (_HIDDEN,), **dict.fromkeys(("model.embed_tokens", "lm_head"), (len(_pieces()), _HIDDEN))}
    weights = {}
    for name, shape in shapes.items():
        values = random.normal(len(shape) == 1, 0.06, shape).astype(np.float32)
        weights[f"{name}.weight"] = gguf.dequantize(gguf.quantize(values, _Q8_0), _Q8_0)
    return weights


def write_gguf(path: Path) -> Path:
    writer, pieces = gguf.GGUFWriter(path, "qwen3"), _pieces()
    writer.add_block_count(_LAYERS)
    writer.add_context_length(_CONTEXT)
    writer.add_embedding_length(_HIDDEN)
    writer.add_feed_forward_length(_MLP)
    writer.add_head_count(_HEADS)
    writer.add_head_count_kv(_KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(pieces)
    writer.add_token_types([gguf.TokenType.CONTROL if "<|" in piece else gguf.TokenType.NORMAL for piece in pieces])
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(len(pieces) - 1)
    writer.add_eos_token_id(len(pieces) - 1)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, _LAYERS)
    for name, values in _weights().items():
        kind = _Q8_0 if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(str(names.get_name(name, (".weight",))), gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_safetensors(folder: Path) -> Path:
    pieces = _pieces()
    config = {
        "model_type": "qwen3",
        "vocab_size": len(pieces),
        "num_hidden_layers": _LAYERS,
        "max_position_embeddings": _CONTEXT,
        "hidden_size": _HIDDEN,
        "intermediate_size": _MLP,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KV_HEADS,
        "head_dim": _HEAD_SIZE,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "tie_word_embeddings": False,
        "eos_token_id": len(pieces) - 1,
    }
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, [("a", "b")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    folder.mkdir()
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": pieces[-1]}), encoding="utf-8")
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    save_file(_weights(), folder / "model.safetensors", {"format": "pt"})
    return folder


def options_for(model: Path, **changes: object) -> LoadOptions:
    return LoadOptions(model=str(model), parallel=1).changed(changes)


def sample_logits(loader: Loader) -> Logits:
    """Returns the logits of a short prompt, and then of a few tokens fed one by one."""
    loader.allocate(loader.planned_cache or CacheSize(blocks=2, slots=1))
    feeds = [
        Feed(range(_PROMPT), 0, _PROMPT, [0]),
        *(Feed([at], at, 1, [0]) for at in range(_PROMPT, _PROMPT + _REPLY)),
    ]
    return np.concatenate([loader.forward(Batch([feed])).copy() for feed in feeds])


def difference(logits: Logits, expected: Logits) -> float:
    """Returns the worst row's error as a share of the logits' spread, or infinity if there is a NaN."""
    return float(np.nan_to_num(((logits - expected).std(axis=1) / expected.std(axis=1)).max(), nan=np.inf))
