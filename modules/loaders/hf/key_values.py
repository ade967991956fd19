"""A cache that grows in steps, and is cut back by simply writing over its end."""

from dataclasses import dataclass, field

import torch

_GROWTH = 128  # positions


@dataclass
class KeyValues:
    """One sequence's keys and values by layer, each [heads, capacity, size]."""

    layers: dict[int, list[torch.Tensor]] = field(default_factory=dict)

    def extend(self, layer: int, start: int, *new: torch.Tensor) -> list[torch.Tensor]:
        end = start + new[0].shape[1]
        stored = self.layers.get(layer)
        if stored is None or stored[0].shape[1] < end:
            grown = [part.new_empty(part.shape[0], end + max(_GROWTH, end // 8), part.shape[2]) for part in new]
            for target, old in zip(grown, stored or (), strict=False):
                target[:, :start] = old[:, :start]
            stored = self.layers[layer] = grown
        for target, part in zip(stored, new, strict=True):
            target[:, start:end] = part
        return [target[:, :end] for target in stored]

    def prefix(self, length: int) -> "KeyValues":
        copy = KeyValues()
        for layer, parts in self.layers.items():
            copy.extend(layer, 0, *(part[:, :length] for part in parts))
        return copy
