"""A llama.cpp context: a cache, and the passes that fill it."""

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modules.loaders.batch import Batch, ControlVector, Feed
from modules.loaders.contract import Logits
from modules.loaders.llama_cpp.file import GgufFile
from modules.loaders.llama_cpp.log import Log, captured_log


class ContextFailed(Exception):
    def __init__(self, log: Log) -> None:
        self.is_out_of_memory, self.reason = log.is_out_of_memory, log.reason


def check_status(status: int) -> None:
    if status != 0:
        raise MemoryError if status in (1, -2) else RuntimeError(f"llama.cpp failed with status {status}")


class LlamaContext:
    def __init__(self, file: GgufFile, parameters: Any) -> None:
        self._api = api = file.api
        with captured_log() as log:
            self.handle = api.llama_init_from_model(file.model, parameters)
        if not self.handle:
            raise ContextFailed(log)
        self.buffer_bytes = log.buffer_bytes
        self.memory = api.llama_get_memory(self.handle)
        self._vocabulary_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(file.model))
        self._most_tokens, self._most_rows = parameters.n_batch, parameters.n_outputs_max
        self._control_digest: bytes | None = None
        # The batch points into arrays of numpy's, so that all its tokens can be set at once.
        self._tokens, self._positions, self._slots = np.zeros((3, self._most_tokens), np.int32)
        self._slot_counts, self._wants_logits = np.ones_like(self._slots), np.zeros(self._most_tokens, np.int8)
        self._slot_pointers = self._slots.ctypes.data + self._slots.itemsize * np.arange(
            self._most_tokens, dtype=np.intp
        )
        self._batch, field_types = api.llama_batch(), dict(api.llama_batch._fields_)
        for name, array in (
            ("token", self._tokens),
            ("pos", self._positions),
            ("n_seq_id", self._slot_counts),
            ("seq_id", self._slot_pointers),
            ("logits", self._wants_logits),
        ):
            setattr(self._batch, name, array.ctypes.data_as(field_types[name]))

    def free(self) -> None:
        self._api.llama_free(self.handle)

    def forward(self, batch: Batch) -> Logits:
        """A control vector holds for a whole context, so tokens with different ones go in passes of their own."""
        slots = np.array([feed.slot for feed in batch.feeds])[batch.feed_indices]
        wants_logits = np.zeros(len(slots), np.int8)
        wants_logits[batch.logit_rows] = 1
        columns = (batch.tokens, batch.positions, slots, wants_logits)
        passes = list(self._passes(batch, wants_logits))
        if len(passes) == 1:
            return self._decode(passes[0][0], *columns)
        logits = np.empty((len(batch.logit_rows), self._vocabulary_size), np.float32)
        for control, indices in passes:
            rows = np.searchsorted(batch.logit_rows, indices[wants_logits[indices] > 0])
            logits[rows] = self._decode(control, *(column[indices] for column in columns))
        return logits

    def _passes(self, batch: Batch, wants_logits: NDArray[np.int8]) -> Iterator[tuple[ControlVector | None, Any]]:
        """Splits a batch into llama.cpp passes, and yields each pass's control vector and token indices."""
        for control, indices in self._by_control(batch):
            while len(indices):
                rows = np.cumsum(wants_logits[indices[: self._most_tokens]])
                count = int(np.searchsorted(rows, self._most_rows, "right"))
                yield control, indices[:count]
                indices = indices[count:]

    def _by_control(self, batch: Batch) -> list[tuple[ControlVector | None, NDArray[np.int64]]]:
        """Groups the tokens by control vector.

        Changing the vector is slow, so the current one goes first, unless a feed has unsteered tokens that must run
        before its steered ones.
        """
        if not batch.steered:
            return [(None, np.arange(len(batch.tokens)))]
        groups: dict[bytes | None, tuple[ControlVector | None, list[int]]] = {None: (None, [])}
        begins_steering = False
        for feed, span in zip(batch.feeds, batch.spans, strict=True):
            boundary = span.start + _plain_count(feed)
            groups[None][1].extend(range(span.start, boundary))
            if feed.control and boundary < span.stop:
                groups.setdefault(feed.control.digest, (feed.control, []))[1].extend(range(boundary, span.stop))
                begins_steering |= boundary > span.start
        order = sorted(groups, key=lambda digest: digest != (None if begins_steering else self._control_digest))
        return [(groups[digest][0], np.array(groups[digest][1], np.int64)) for digest in order]

    def _decode(self, control: ControlVector | None, *columns: NDArray[Any]) -> Logits:
        self.steer(control)
        self._batch.n_tokens = count = len(columns[0])
        for field, column in zip(
            (self._tokens, self._positions, self._slots, self._wants_logits), columns, strict=True
        ):
            field[:count] = column
        check_status(self._api.llama_decode(self.handle, self._batch))
        shape = (int(np.count_nonzero(columns[-1])), self._vocabulary_size)
        if shape[0] == 0:
            return np.empty(shape, np.float32)
        return np.ctypeslib.as_array(self._api.llama_get_logits(self.handle), shape)

    def steer(self, control: ControlVector | None) -> None:
        """Sets the context's control vector. llama.cpp takes no direction for the first layer."""
        if (digest := control.digest if control else None) == self._control_digest:
            return
        self._api.llama_synchronize(self.handle)  # A pass that is still running reads the old vector.
        if control is None:
            status = self._api.llama_set_adapter_cvec(self.handle, None, 0, 0, -1, -1)
        else:
            values = np.ascontiguousarray(control.directions[1:], np.float32)
            pointer = values.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            status = self._api.llama_set_adapter_cvec(
                self.handle, pointer, values.size, values.shape[1], 1, len(values)
            )
        if status != 0:
            raise MemoryError
        self._control_digest = digest


def _plain_count(feed: Feed) -> int:
    """Returns how many of the feed's tokens come before its steering begins."""
    return min(max(feed.control.start - feed.start, 0), len(feed.tokens)) if feed.control else len(feed.tokens)
