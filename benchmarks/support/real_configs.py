"""Reads the configurations of real models, and changes their sizes."""

import json
from pathlib import Path
from typing import Any

Config = dict[str, Any]

_FOLDER = Path(__file__).with_name("configs")
NAMES = tuple(sorted(path.stem for path in _FOLDER.glob("*.json")))
SMOL_VOCABULARY_SIZE = 49152
_SMOL_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def real_config(name: str) -> Config:
    return json.loads((_FOLDER / f"{name}.json").read_text(encoding="utf-8"))


def text_part(config: Config) -> Config:
    return config.get("text_config", config)


def resized_config(name: str, **changes: Any) -> Config:
    """Returns a real configuration with SmolLM2's vocabulary, and with these changes to its text model.

    The values that are given for each layer follow `num_hidden_layers`: they are cut off, or start over.
    """
    config = real_config(name)
    text = text_part(config)
    real_count: int = text["num_hidden_layers"]
    layers = [index % real_count for index in range(changes.get("num_hidden_layers", real_count))]
    for key in text.keys() & {"layer_types", "no_rope_layers"}:
        text[key] = [text[key][layer] for layer in layers]
    if pattern := text.get("hybrid_override_pattern"):
        text["hybrid_override_pattern"] = "".join(pattern[layer] for layer in layers)
    if attending := text.get("full_attn_idxs"):
        text["full_attn_idxs"] = [index for index, layer in enumerate(layers) if layer in attending]
    for key in text.keys() & {"vocab_size", "vocab_size_per_layer_input"}:
        text[key] = changes.get("vocab_size", SMOL_VOCABULARY_SIZE)
    for part in (config, text):
        part |= {key: token for key, token in _SMOL_TOKEN_IDS.items() if part.get(key) is not None}
    text |= changes
    return config
