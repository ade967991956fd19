"""What the scheduler asks of a model's cache, whoever keeps the memory."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from modules.engine.cache.block_pool import BlockPool
from modules.engine.cache.shift import best_moves
from modules.engine.sequence import EXACT, Chunk, Sequence
from modules.loaders.batch import Batch, Feed
from modules.loaders.contract import Loader, Logits


class _Saved(NamedTuple):
    """Keys and values on their way to another place."""

    start: int
    end: int
    kv: object


class KvCache(ABC):
    """A sequence is attached; then in each step it reserves, goes forward and commits; then it is detached."""

    def __init__(self, loader: Loader, blocks: int) -> None:
        self.loader, self.pool = loader, BlockPool(blocks)
        self._moves: dict[Sequence, list[_Saved]] = {}

    @abstractmethod
    def fits(self, reusable: Mapping[Sequence, int]) -> bool:
        """Whether there is room for all their tokens, if so many of each may come from the cache."""

    def attach(self, sequence: Sequence, reusable: int) -> None:
        """Sets `num_computed` to as many of its first `reusable` tokens as are here already."""
        if sequence.may_shift and self.loader.can_shift:
            # They are copied out at once, since making room for the sequence may evict them.
            movable = sequence.tokens[: min(reusable, sequence.plain_length)]
            moves = best_moves(movable, self._prefix_length(sequence, reusable), self._donors(sequence.cache_salt))
            with contextlib.suppress(MemoryError):  # it only saves time
                self._moves[sequence] = [
                    _Saved(target, target + len(source.tokens), self.loader.save_kv(source)) for source, target in moves
                ]
        self._attach(sequence, reusable)

    def shift(self, sequence: Sequence) -> int:
        """Puts in what was found elsewhere, if the sequence has come to it and has reserved. Returns its length."""
        moves, before = self._moves.get(sequence), sequence.num_computed
        while moves and moves[0].start <= sequence.num_computed:
            start, end, kv = moves.pop(0)
            if start == sequence.num_computed:
                with contextlib.suppress(MemoryError):
                    self.loader.restore_kv(kv, self._feed(Chunk(sequence, sequence.tokens[start:end], 0)))
                    sequence.num_computed, sequence.exact_length = end, min(sequence.exact_length, start)
        return sequence.num_computed - before

    @abstractmethod
    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Makes room for it to compute up to that length. False if only running sequences are in the way."""

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """Where a chunk should end that may go up to `end`."""
        moves = self._moves.get(sequence)
        return min(end, moves[0].start) if moves else end

    def mark(self, sequence: Sequence) -> None:  # noqa: B027 (most caches can go back to any length)
        """Guesses follow, so the next commit may cut the sequence back as far as its present length."""

    def forward(self, chunks: list[Chunk], meanwhile: Callable[[], object] = lambda: None) -> Logits:
        """After an exception each sequence is usable, though it may have to compute more again."""
        try:
            logits = self.loader.forward_while(Batch([self._feed(chunk) for chunk in chunks]), meanwhile)
        except Exception:
            for sequence, *_ in chunks:
                self._truncate(sequence, sequence.num_computed)
            raise
        for sequence, tokens, *_ in chunks:
            sequence.num_computed += len(tokens)
        return logits

    def commit(self, sequence: Sequence, length: int) -> None:
        """What it has computed is right up to that length, and others may reuse it. The rest is dropped."""
        if length < sequence.num_computed:
            self._truncate(sequence, length)
        self._remember(sequence)

    def detach(self, sequence: Sequence, keep: bool) -> None:
        """With `keep`, what it has computed stays for as long as there is room."""
        self._moves.pop(sequence, None)
        self._detach(sequence, keep)
        sequence.num_computed, sequence.exact_length = 0, EXACT

    @abstractmethod
    def evict_all(self) -> bool:
        """Forgets what no attached sequence needs. False if there was nothing."""

    @abstractmethod
    def check_integrity(self, is_idle: bool = False) -> None:
        """With no request left, only what is remembered may hold blocks."""

    @abstractmethod
    def _attach(self, sequence: Sequence, reusable: int) -> None: ...

    @abstractmethod
    def _detach(self, sequence: Sequence, keep: bool) -> None: ...

    @abstractmethod
    def _prefix_length(self, sequence: Sequence, reusable: int) -> int:
        """What attaching it would find."""

    @abstractmethod
    def _donors(self, cache_salt: str) -> Iterable[Feed]:
        """Texts that have been computed with this salt, and where they lie."""

    @abstractmethod
    def _feed(self, chunk: Chunk) -> Feed: ...

    @abstractmethod
    def _truncate(self, sequence: Sequence, length: int) -> None:
        """`num_computed` becomes that length, or less."""

    @abstractmethod
    def _remember(self, sequence: Sequence) -> None: ...
