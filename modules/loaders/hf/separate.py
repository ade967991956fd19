"""Runs one sequence at a time, with the model's own cache. It suits every model, encoder-decoders too."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from modules.loaders.contract import Feed, ModelInfo
from modules.loaders.hf.base import ModuleLoader
from modules.loaders.options import LoadOptions


@dataclass
class _State:
    cache: Any = None
    length: int = 0
    encoded: Any = None  # the encoder's output


class SeparateLoader(ModuleLoader):
    def __init__(self, module: Any, info: ModelInfo, options: LoadOptions, one_token_a_pass: bool = False) -> None:
        """Some recurrent models can go on from their cache only by `one_token_a_pass`."""
        super().__init__(module, info, options)
        self._states: dict[int, _State] = {}
        self._one_token_a_pass = one_token_a_pass
        self._selects_rows = "logits_to_keep" in inspect.signature(module.forward).parameters
        self.forward([Feed(-1, 0, [0, 0], 0, (0,))])
        config = module.config.get_text_config(decoder=True)
        self.can_rollback = self.truncate(-1, 1) == 1 and not getattr(config, "sliding_window", None)
        self.release(-1)

    def _logits(self, feeds: Sequence[Feed]) -> torch.Tensor:
        return torch.cat([self._feed(feed) for feed in feeds])

    def _feed(self, feed: Feed) -> torch.Tensor:
        state = self._states.pop(feed.sequence, _State())  # a pass that fails halfway leaves no usable cache
        if self.info.decoder_start and state.encoded is None:
            state.encoded = self._module.get_encoder()(input_ids=self._tensor(feed.source)[None])
        size = 1 if self._one_token_a_pass and state.length else len(feed.tokens)
        parts = [self._pass(state, feed.tokens[at : at + size], feed.rows) for at in range(0, len(feed.tokens), size)]
        self._states[feed.sequence] = state
        logits = torch.cat(parts)
        return logits[len(logits) - feed.rows :]

    def _pass(self, state: _State, tokens: Sequence[int], rows: int) -> torch.Tensor:
        arguments: dict[str, Any] = {"logits_to_keep": max(rows, 1)} if self._selects_rows else {}
        if state.encoded is None:
            arguments["input_ids"] = self._tensor(tokens)[None]
        else:
            arguments.update(decoder_input_ids=self._tensor(tokens)[None], encoder_outputs=state.encoded)
        output = self._module(**arguments, cache=state.cache, use_cache=True)
        state.cache, state.length = output.cache, state.length + len(tokens)
        logits: torch.Tensor = output.logits[0]
        return logits

    def truncate(self, sequence: int, length: int) -> int:
        state = self._states.get(sequence)
        if state is None:
            return 0
        if length < state.length:
            try:
                with torch.inference_mode():
                    state.cache.crop(length - state.length)
            except (RuntimeError, ValueError, NotImplementedError):  # recurrent, or beyond its window
                length = 0
            state.cache, state.length = state.cache if length else None, length
        return state.length

    def _copy(self, source: int, target: int, length: int) -> int:
        original = self._states[source]
        self._states[target] = _State(copy.deepcopy(original.cache), original.length, original.encoded)
        return self.truncate(target, length)

    def release(self, sequence: int) -> None:
        self._states.pop(sequence, None)
