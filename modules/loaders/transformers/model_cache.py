"""Cuts back and copies the cache objects of transformers' own models."""

import copy
from typing import Any

import torch
from transformers import cache_utils


class _RewindableWindow(cache_utils.DynamicSlidingWindowLayer):
    """Keeps the keys that have left the window, so that it can go back any distance."""

    def __init__(self, sliding_window: int) -> None:
        super().__init__(sliding_window)
        self.activate_past_recording()

    def crop(self, tokens_to_remove: int) -> None:
        cache_utils.DynamicLayer.crop(self, tokens_to_remove)
        if self.is_initialized:
            self.cumulative_length = self.keys.shape[-2]


# These hold every position's keys and values, and replace the tensors instead of writing into them.
_GROWING = (cache_utils.DynamicLayer, _RewindableWindow, cache_utils.LinearAttentionAndFullAttentionLayer)


def rewindable_like(cache: Any, config: Any) -> Any:
    """An empty cache to use instead of the model's own, if that has sliding windows. Otherwise None."""
    window = cache_utils.DynamicSlidingWindowLayer
    if type(cache) is not cache_utils.DynamicCache or not any(type(layer) is window for layer in cache.layers):
        return None
    empty = cache_utils.DynamicCache(config=config)
    empty.layers = [_RewindableWindow(each.sliding_window) if type(each) is window else each for each in empty.layers]
    return empty


def can_crop(cache: Any) -> bool:
    own = getattr(cache, "self_attention_cache", cache)
    if any(getattr(layer, "is_sliding", False) and type(layer) not in _GROWING for layer in getattr(own, "layers", ())):
        return False  # Cropping such a layer fails only once its window is full, which the test below would miss.
    try:
        clone(cache).crop(-1)
    except (AttributeError, RuntimeError, ValueError, NotImplementedError):
        return False
    return True


def clone(cache: Any) -> Any:
    """Returns a copy that shares the original's keys and values until it grows."""
    return copy.deepcopy(cache, {id(tensor): tensor for tensor in _keys_and_values(cache)})


def snapshot(cache: Any) -> tuple[Any, int]:
    """Returns a copy of the cache without its keys and values, and that copy's size in bytes."""
    copies: dict[int, Any] = {id(tensor): None for tensor in _keys_and_values(cache)}
    state = copy.deepcopy(cache, copies)
    return state, sum(each.nbytes for each in copies.values() if isinstance(each, torch.Tensor))


def restored(state: Any, later: Any, length: int) -> Any:
    """The cache as it was at a snapshot, with the keys and values of a later one."""
    cache = copy.deepcopy(state)
    for layer, whole in zip(_growing_layers(cache), _growing_layers(later), strict=True):
        layer.keys, layer.values = whole.keys[..., :length, :], whole.values[..., :length, :]
    return cache


def _growing_layers(cache: Any) -> list[Any]:
    return [layer for layer in getattr(cache, "layers", ()) if type(layer) in _GROWING and layer.is_initialized]


def _keys_and_values(cache: Any) -> list[torch.Tensor]:
    return [tensor for layer in _growing_layers(cache) for tensor in (layer.keys, layer.values)]
