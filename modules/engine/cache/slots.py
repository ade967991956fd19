"""The cache of a loader that keeps each sequence's memory itself, in a numbered slot. The pool only counts it."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from modules.engine.cache import checkpoints
from modules.engine.cache.base import KvCache
from modules.engine.cache.block_pool import BlockPool
from modules.engine.cache.checkpoints import Checkpoint
from modules.engine.sequence import Chunk, Sequence
from modules.loaders.batch import BLOCK_SIZE, Feed, blocks_for
from modules.loaders.contract import CacheSize, SlotLoader


@dataclass(eq=False)
class _Slot:
    number: int
    sequence: Sequence
    blocks: list[int] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)
    prompt_checkpoint: int = 0  # the length at which one is due
    before_guesses: tuple[int, object] = (0, None)  # a length and its state, kept only until the next commit


class SlotCache(KvCache):
    loader: SlotLoader

    def __init__(self, loader: SlotLoader, size: CacheSize) -> None:
        super().__init__(loader, size.blocks)
        self._slot_count, self._checkpoint_pool = size.slots, BlockPool(size.checkpoints)
        self._attached: dict[Sequence, _Slot] = {}
        self._idle: list[_Slot] = []  # least recently used first

    @property
    def _slots(self) -> list[_Slot]:
        return [*self._idle, *self._attached.values()]

    def fits(self, reusable: Mapping[Sequence, int]) -> bool:
        held = {block for slot in self._attached.values() for block in slot.blocks}
        needed = 0
        for sequence, limit in reusable.items():
            donor, length = self._best_donor(sequence, limit)
            shared = self._shared_blocks(donor, length) if donor else []
            needed += self._blocks_for(sequence, len(sequence.tokens)) - len(held.intersection(shared))
        return len(self._attached) + len(reusable) <= self._slot_count and len(held) + needed <= self.pool.size

    def _attach(self, sequence: Sequence, reusable: int) -> None:
        donor, length = self._best_donor(sequence, reusable)
        if donor and donor.sequence.exact_length < length:
            sequence.exact_length = donor.sequence.exact_length
        if donor is None:
            slot = self._new_slot(sequence)
        elif donor in self._idle and (length == donor.sequence.num_computed or self._is_crowded(sequence)):
            self._idle.remove(donor)
            slot, sequence.num_computed, donor.sequence = donor, donor.sequence.num_computed, sequence
        else:
            slot = self._fork(donor, sequence, length)
        self._attached[sequence] = slot
        if length < sequence.num_computed:
            self._truncate(sequence, length)
        slot.prompt_checkpoint = len(sequence.tokens) - checkpoints.BEFORE_PROMPT_END
        if sequence.num_computed and not self.loader.can_rollback:
            self._save_checkpoint(slot, is_boundary=True)

    def reserve(self, sequence: Sequence, length: int) -> bool:
        blocks, needed = self._attached[sequence].blocks, self._blocks_for(sequence, length)
        while len(blocks) < needed:
            if self.pool.available:
                blocks.append(self.pool.allocate())
            elif self._idle:
                self._free(self._idle.pop(0))
            else:
                return False
        return True

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        due = self._attached[sequence].prompt_checkpoint
        is_due = sequence.num_computed < due < end and not self.loader.can_rollback
        return super().chunk_end(sequence, due if is_due else end)

    def mark(self, sequence: Sequence) -> None:
        if not self.loader.can_rollback and sequence.num_computed:
            slot = self._attached[sequence]
            with contextlib.suppress(MemoryError):  # an earlier checkpoint will do
                slot.before_guesses = sequence.num_computed, self.loader.save_state(slot.number)

    def _detach(self, sequence: Sequence, keep: bool) -> None:
        length = sequence.num_computed
        is_news = all(sequence.common_prefix(slot.sequence, length) < length for slot in self._idle)
        keep = keep and length > 0 and is_news and self.reserve(sequence, length)
        slot = self._attached.pop(sequence)
        slot.sequence, slot.before_guesses = replace(sequence, tokens=sequence.tokens[:length]), (0, None)
        if keep:
            self._release_blocks(slot, self._blocks_for(sequence, length))
            self._idle.append(slot)
        else:
            self._free(slot)

    def evict_all(self) -> bool:
        had_any = bool(self._idle)
        while self._idle:
            self._free(self._idle.pop())
        return had_any

    def check_integrity(self, is_idle: bool = False) -> None:
        assert not (is_idle and self._attached), "nothing is held"
        slots = self._slots
        self.pool.check_integrity([block for slot in slots for block in slot.blocks])
        self._checkpoint_pool.check_integrity([each.block for slot in slots for each in slot.checkpoints])
        assert len({slot.number for slot in slots}) == len(slots) <= self._slot_count
        assert all(each.length <= slot.sequence.num_computed for slot in slots for each in slot.checkpoints)

    def _prefix_length(self, sequence: Sequence, reusable: int) -> int:
        return self._best_donor(sequence, reusable)[1]

    def _donors(self, cache_salt: str) -> Iterator[Feed]:
        for slot in reversed(self._idle):
            if slot.sequence.cache_salt == cache_salt:
                yield Feed(slot.sequence.tokens[: slot.sequence.plain_length], 0, 0, slot=slot.number)

    def _feed(self, chunk: Chunk) -> Feed:
        return chunk.feed((), self._attached[chunk.sequence].number, ())

    def _truncate(self, sequence: Sequence, length: int) -> None:
        slot, state = self._attached[sequence], None
        if not self.loader.can_rollback:
            saved = [(0, None), slot.before_guesses, *((each.length, each.state) for each in slot.checkpoints)]
            length, state = max((each for each in saved if each[0] <= length), key=lambda each: each[0])
            slot.before_guesses = 0, None
        sequence.num_computed = length = self.loader.truncate(slot.number, length, state)
        self._release_blocks(slot, length // BLOCK_SIZE)  # the next one may be shared, and is about to differ
        while slot.checkpoints and slot.checkpoints[-1].length > length:
            self._checkpoint_pool.release([slot.checkpoints.pop().block])

    def _remember(self, sequence: Sequence) -> None:
        if self.loader.can_rollback:
            return
        slot, length = self._attached[sequence], sequence.num_computed
        slot.before_guesses = 0, None
        gap = length - (slot.checkpoints[-1].length if slot.checkpoints else 0)
        is_boundary = length == slot.prompt_checkpoint
        if gap >= (1 if is_boundary else checkpoints.INTERVAL):
            self._save_checkpoint(slot, is_boundary)

    def _save_checkpoint(self, slot: _Slot, is_boundary: bool) -> None:
        length = slot.sequence.num_computed
        if slot.checkpoints and slot.checkpoints[-1].length == length:
            slot.checkpoints[-1] = slot.checkpoints[-1]._replace(is_boundary=is_boundary)
            return
        if len(slot.checkpoints) == checkpoints.MAX_CHECKPOINTS:
            self._drop_checkpoint(slot)
        while not self._checkpoint_pool.available:
            oldest = next((each for each in self._idle if each.checkpoints), None)
            self._drop_checkpoint(oldest or max(self._attached.values(), key=lambda each: len(each.checkpoints)))
        with contextlib.suppress(MemoryError):  # it only saves time
            state = self.loader.save_state(slot.number)
            slot.checkpoints.append(Checkpoint(length, state, is_boundary, self._checkpoint_pool.allocate()))

    def _drop_checkpoint(self, slot: _Slot) -> None:
        self._checkpoint_pool.release([slot.checkpoints.pop(checkpoints.least_useful(slot.checkpoints)).block])

    def _best_donor(self, sequence: Sequence, reusable: int) -> tuple[_Slot | None, int]:
        """The slot that can give the longest prefix, and its length."""
        best: tuple[_Slot | None, int] = (None, 0)
        for slot in self._slots:
            length = sequence.common_prefix(slot.sequence, min(reusable, slot.sequence.num_computed))
            if length < slot.sequence.num_computed and not self.loader.can_rollback:
                checkpoint = checkpoints.latest(slot.checkpoints, length)
                length = checkpoint.length if checkpoint else 0
            if length > best[1]:
                best = slot, length
        return best

    def _fork(self, donor: _Slot, sequence: Sequence, length: int) -> _Slot:
        """A whole copy, for the caller to cut back to `length`."""
        slot = self._new_slot(sequence)
        try:
            self.loader.copy(donor.number, slot.number)
        except MemoryError:  # the step that follows reports it
            return slot
        sequence.num_computed = donor.sequence.num_computed
        slot.blocks, slot.checkpoints = self._shared_blocks(donor, length), list(donor.checkpoints)
        self.pool.retain(slot.blocks)
        self._checkpoint_pool.retain([each.block for each in slot.checkpoints])
        return slot

    def _new_slot(self, sequence: Sequence) -> _Slot:
        if len(self._slots) == self._slot_count:
            self._free(self._idle.pop(0))
        return _Slot(min(set(range(self._slot_count)) - {slot.number for slot in self._slots}), sequence)

    def _shared_blocks(self, donor: _Slot, length: int) -> list[int]:
        return donor.blocks[: length // BLOCK_SIZE] if self.loader.shares_prefixes else []

    def _is_crowded(self, newcomer: Sequence) -> bool:
        needed = self._blocks_for(newcomer, len(newcomer.tokens))
        return len(self._slots) == self._slot_count or needed > self.pool.available

    @staticmethod
    def _blocks_for(sequence: Sequence, length: int) -> int:
        return blocks_for(length + len(sequence.source))

    def _release_blocks(self, slot: _Slot, kept: int) -> None:
        self.pool.release(slot.blocks[kept:])
        del slot.blocks[kept:]

    def _free(self, slot: _Slot) -> None:
        self.loader.release(slot.number)
        self.pool.release(slot.blocks)
        self._checkpoint_pool.release([each.block for each in slot.checkpoints])
