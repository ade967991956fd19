"""Runs one sequence at a time, with the model's own cache. It suits every model, encoder-decoders too."""

import dataclasses
import inspect
from typing import Any

import torch

from modules.loaders.batch import Batch, Feed
from modules.loaders.contract import CacheSize, ModelInfo, SlotLoader
from modules.loaders.torch_common.base import ModuleLoader, inference
from modules.loaders.torch_common.hidden_state_hook import HiddenStateHook, decoder_layers, hooked
from modules.loaders.transformers import model_cache


@dataclasses.dataclass
class _Slot:
    cache: Any = None
    length: int = 0
    encoded: Any = None  # the encoder's output


class SequentialLoader(ModuleLoader, SlotLoader):
    def __init__(self, module: Any, info: ModelInfo, one_token_a_pass: bool = False) -> None:
        """`one_token_a_pass` is for recurrent models that can continue from their cache only one token at a time."""
        super().__init__(module, info)
        self._slots: dict[int, _Slot] = {}
        self._one_token_a_pass, self._layers = one_token_a_pass, decoder_layers(module)
        self._selects_rows = "logits_to_keep" in inspect.signature(module.forward).parameters
        self._empty_cache = None
        with inference():
            self._empty_cache = model_cache.rewindable_like(self._probe(2), module.config)
            self.can_rollback = model_cache.can_crop(self._probe(2))
            if not self.can_rollback:  # In a cache of an unknown kind, the state may grow with the length.
                first, second = (model_cache.snapshot(self._probe(length))[1] for length in (2, 3))
                self.state_bytes = first + (second - first) * info.context_size

    def _probe(self, length: int) -> Any:
        self._feed(Feed([0] * length, 0, 0, source=(0,)))
        return self._slots.pop(0).cache

    def allocate(self, size: CacheSize) -> None:
        self._slots.clear()

    def _logits(self, batch: Batch) -> torch.Tensor:
        return torch.cat([self._feed(feed) for feed in batch.feeds])

    def _feed(self, feed: Feed) -> torch.Tensor:
        # The slot is taken out until the end, because a pass that fails halfway leaves no usable cache.
        slot = self._slots.pop(feed.slot, None) or _Slot(model_cache.clone(self._empty_cache))
        if self.info.decoder_start and slot.encoded is None:
            slot.encoded = self._module.get_encoder()(input_ids=self._tensor(feed.source)[None])
        size = 1 if self._one_token_a_pass and slot.length else len(feed.tokens)
        parts = []
        for at in range(0, len(feed.tokens), size):
            part, later = feed.tokens[at : at + size], len(feed.tokens) - at - size
            states = None if feed.states is None else feed.states[: max(feed.rows - later, 0)][-size:]
            batch = Batch([feed._replace(tokens=part, start=feed.start + at, rows=0, states=states)])
            with hooked(self._layers, HiddenStateHook.if_needed(batch, self._device)):
                parts.append(self._pass(slot, batch, feed.rows))
        self._slots[feed.slot] = slot
        logits = torch.cat(parts)
        return logits[len(logits) - feed.rows :]

    def _pass(self, slot: _Slot, batch: Batch, rows: int) -> torch.Tensor:
        arguments: dict[str, Any] = {"logits_to_keep": max(rows, 1)} if self._selects_rows else {}
        tokens = batch.tokens
        if batch.rope_positions.ndim > 1:
            arguments["position_ids"] = self._tensor(batch.rope_positions)[:, None]
        if slot.encoded is None:
            arguments["input_ids"] = self._tensor(tokens)[None]
        else:
            arguments.update(decoder_input_ids=self._tensor(tokens)[None], encoder_outputs=slot.encoded)
        output = self._module(**arguments, cache=slot.cache, use_cache=True)
        slot.cache, slot.length = output.cache, slot.length + len(tokens)
        logits: torch.Tensor = output.logits[0]
        return logits

    def truncate(self, slot: int, length: int, state: object = None) -> int:
        held = self._slots.pop(slot, None)
        if held is None or length == 0:
            return 0
        try:
            with inference():
                if state is not None:
                    held.cache = model_cache.restored(state, held.cache, length)
                elif length < held.length:
                    held.cache.crop(length - held.length)
        except MemoryError:
            return 0
        self._slots[slot], held.length = held, length
        return length

    def save_state(self, slot: int) -> object:
        with inference():
            return model_cache.snapshot(self._slots[slot].cache)[0]

    def copy(self, source: int, target: int) -> None:
        with inference():
            original = self._slots[source]
            self._slots[target] = dataclasses.replace(original, cache=model_cache.clone(original.cache))

    def release(self, slot: int) -> None:
        self._slots.pop(slot, None)
