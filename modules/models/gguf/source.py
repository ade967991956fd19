"""A GGUF file's tensors, under the names that transformers gives them."""

import re
from collections.abc import Mapping
from types import MappingProxyType

from modules.models.gguf.header import Unsupported
from modules.models.quants import QUANT_TYPES
from modules.models.tensors import FileSource, Place

_OUTSIDE_LAYERS: Mapping[str, str] = MappingProxyType(
    {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
    | {name: name for name in ("rope_freqs", "rope_factors_short", "rope_factors_long")}
)
_IN_A_LAYER: Mapping[str, str] = MappingProxyType(
    {
        **{f"attn_{role}": f"self_attn.{role}_proj" for role in ("q", "k", "v", "qkv")},
        **{f"attn_{role}_norm": f"self_attn.{role}_norm" for role in ("q", "k")},
        **{f"ffn_{role}": f"mlp.{role}_proj" for role in ("gate", "up", "down")},
        **{f"ffn_{role}_exps": f"mlp.experts.{role}_proj" for role in ("gate", "up", "down")},
        "attn_output": "self_attn.o_proj",
        "attn_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
        "ffn_gate_inp": "mlp.gate",
        "post_attention_norm": "post_attention_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
)


def gguf_source(places: Mapping[str, Place], architecture: str) -> FileSource:
    in_a_layer = dict(_IN_A_LAYER)
    if architecture.startswith("gemma"):
        in_a_layer["ffn_norm"] = "pre_feedforward_layernorm"
    if architecture == "phi3":
        in_a_layer["ffn_up"] = "mlp.gate_up_proj"
    renamed = {}
    for name, place in places.items():
        found = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
        if not (found and (module := (in_a_layer if found[1] else _OUTSIDE_LAYERS).get(found[2]))):
            raise Unsupported(f"the tensor {name[:80]!r}")
        if place.kind not in (*QUANT_TYPES, "F32", "F16", "BF16"):
            raise Unsupported(f"weights in {place.kind}")
        renamed[f"{f'model.layers.{found[1]}.' if found[1] else ''}{module}.{found[3]}"] = place
    return FileSource(renamed)
