"""The pooling, dense and normalising modules that a sentence-transformers model lists in its modules.json."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from modules.errors import LoadError
from modules.models.model_files import read_json

Tensor = torch.Tensor
Head = Callable[[Tensor], Tensor]

_OLD_NAMES = (
    ("cls", "cls_token"),
    ("max", "max_tokens"),
    ("mean", "mean_tokens"),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    ("weightedmean", "weightedmean_tokens"),
    ("lasttoken", "lasttoken"),
)


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def activation(dotted_name: str) -> Head:
    """Builds an activation by name. Only `torch.nn` is searched, so that a config cannot run other code."""
    return getattr(torch.nn, dotted_name.rpartition(".")[2])()


class Heads:
    """Turns hidden states into embeddings. Without a modules.json it takes their mean, or a decoder's last one."""

    def __init__(self, folder: Path, is_decoder: bool) -> None:
        self._modes, self._heads = ["lasttoken" if is_decoder else "mean"], list[Head]()
        self.pools_prompt, self.normalises = True, False
        listing = folder / "modules.json"
        for entry in json.loads(listing.read_bytes()) if listing.is_file() else ():
            kind, own = entry["type"].rpartition(".")[2], folder / entry["path"]
            if kind == "Pooling":
                self._read_pooling(read_json(own / "config.json"))
            elif kind == "Dense":
                self._heads.append(_dense(own))
            elif kind == "Normalize":
                self._heads.append(torch.nn.functional.normalize)
            elif kind != "Transformer":
                raise LoadError(f"{listing} lists a module that Tiller lacks, {kind}.")
            self.normalises = kind == "Normalize"

    def _read_pooling(self, config: dict[str, Any]) -> None:
        modes = config.get("pooling_mode") or [mode for mode, old in _OLD_NAMES if config.get(f"pooling_mode_{old}")]
        self._modes = [modes] if isinstance(modes, str) else modes or ["mean"]
        self.pools_prompt = config.get("include_prompt", True)

    def __call__(self, states: Tensor, mask: Tensor) -> Tensor:
        """`states` has the shape [texts, tokens, size], and `mask` the shape [texts, tokens]."""
        vectors = torch.cat([_pooled(mode, states, mask) for mode in self._modes], 1)
        for head in self._heads:
            vectors = head(vectors)
        return vectors


def _pooled(mode: str, states: Tensor, mask: Tensor) -> Tensor:
    places = mask * torch.arange(1, mask.shape[1] + 1)
    if mode in ("cls", "lasttoken"):
        return states[torch.arange(len(states)), (mask if mode == "cls" else places).argmax(1)]
    if mode == "max":
        return states.masked_fill(mask[..., None] == 0, -1e9).amax(1)
    weights = (places if mode == "weightedmean" else mask).float()[..., None]
    return (states * weights).sum(1) / weights.sum(1).clamp(min=1) ** (0.5 if mode == "mean_sqrt_len_tokens" else 1)


def _dense(folder: Path) -> Head:
    config: dict[str, Any] = read_json(folder / "config.json")
    if config.get("use_residual"):
        raise LoadError(f"{folder} has a residual connection, which Tiller lacks.")
    path = folder / "model.safetensors"
    stored = load_file(path) if path.is_file() else torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True)
    weight, after = stored["linear.weight"].float(), activation(config["activation_function"])
    return lambda vectors: after(vectors @ weight.T + stored.get("linear.bias", 0))
