"""The cache of a loader that keeps each sequence's memory itself, in a numbered slot. The pool only counts it."""

from collections.abc import Iterator, Mapping

from modules.engine.cache.base import BaseCache
from modules.engine.cache.entry import Entry
from modules.engine.sequence import Chunk, Sequence
from modules.loaders.batch import BLOCK_SIZE, Feed, blocks_for
from modules.loaders.contract import SlotLoader


class SlotCache(BaseCache[Entry]):
    loader: SlotLoader

    def fits(self, reusable: Mapping[Sequence, int]) -> bool:
        held = {block for entry in self._attached.values() for block in entry.blocks}
        needed = 0
        for sequence, limit in reusable.items():
            donor, length = self._best_donor(sequence, limit)
            shared = self._shared_blocks(donor, length) if donor else []
            needed += self._blocks_for(sequence, len(sequence.tokens)) - len(held.intersection(shared))
        return len(self._attached) + len(reusable) <= self._size.slots and len(held) + needed <= self.pool.size

    def _attach(self, sequence: Sequence, reusable: int) -> None:
        donor, length = self._best_donor(sequence, reusable)
        if donor and donor.sequence.exact_length < length:
            sequence.exact_length = donor.sequence.exact_length
        if donor is None:
            entry = self._new_entry(sequence)
        elif donor in self._idle and (length == donor.sequence.num_computed or self._is_crowded(sequence)):
            self._idle.remove(donor)
            entry, sequence.num_computed, donor.sequence = donor, donor.sequence.num_computed, sequence
        else:
            entry = self._fork(donor, sequence, length)
        self._attached[sequence] = entry
        if length < sequence.num_computed:
            self._truncate(sequence, length)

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

    def _detach(self, sequence: Sequence, keep: bool) -> None:
        length = sequence.num_computed
        is_new = all(sequence.common_prefix(entry.sequence, length) < length for entry in self._idle)
        keep = keep and length > 0 and is_new and self.reserve(sequence, length)
        entry = self._attached.pop(sequence)
        entry.sequence, entry.before_draft = self._snapshot(sequence), (0, None)
        if keep:
            self._release_blocks(entry, self._blocks_for(sequence, length))
            self._idle.append(entry)
        else:
            self._free(entry)

    def check_integrity(self, is_idle: bool = False) -> None:
        super().check_integrity(is_idle)
        self.pool.check_integrity([block for entry in self._entries for block in entry.blocks])
        assert len({entry.slot for entry in self._entries}) == len(self._entries) <= self._size.slots

    def _prefix_length(self, sequence: Sequence, reusable: int) -> int:
        return self._best_donor(sequence, reusable)[1]

    def _shift_donors(self, cache_salt: str) -> Iterator[Feed]:
        for entry in reversed(self._idle):
            if entry.sequence.cache_salt == cache_salt:
                yield Feed(entry.sequence.tokens[: entry.sequence.plain_length], 0, 0, slot=entry.slot)

    def _feed(self, chunk: Chunk) -> Feed:
        return chunk.feed((), self._attached[chunk.sequence].slot, ())

    def _truncate(self, sequence: Sequence, length: int) -> None:
        entry = self._attached[sequence]
        sequence.num_computed = length = self.loader.truncate(entry.slot, *self._checkpoints.latest(entry, length))
        self._release_blocks(entry, length // BLOCK_SIZE)  # The next block may be shared, and is about to differ.
        self._checkpoints.truncate(entry, length)

    def _best_donor(self, sequence: Sequence, reusable: int) -> tuple[Entry | None, int]:
        """The entry that can give the longest prefix, and its length."""
        best: tuple[Entry | None, int] = (None, 0)
        for entry in self._entries:
            length = sequence.common_prefix(entry.sequence, min(reusable, entry.sequence.num_computed))
            if length < entry.sequence.num_computed:
                length, _ = self._checkpoints.latest(entry, length)
            if length > best[1]:
                best = entry, length
        return best

    def _fork(self, donor: Entry, sequence: Sequence, length: int) -> Entry:
        """Copies the donor's whole slot into a new entry. The caller cuts the copy back to `length`."""
        entry = self._new_entry(sequence)
        try:
            self.loader.copy(donor.slot, entry.slot)
        except MemoryError:  # The step that follows reports the lack of memory.
            return entry
        sequence.num_computed = donor.sequence.num_computed
        entry.blocks, entry.checkpoints = self._shared_blocks(donor, length), self._checkpoints.share(donor.checkpoints)
        entry.before_draft = donor.before_draft
        self.pool.retain(entry.blocks)
        return entry

    def _new_entry(self, sequence: Sequence) -> Entry:
        if len(self._entries) == self._size.slots:
            self._free(self._idle.pop(0))
        return Entry(sequence, min(set(range(self._size.slots)) - {entry.slot for entry in self._entries}))

    def _shared_blocks(self, donor: Entry, length: int) -> list[int]:
        return donor.blocks[: length // BLOCK_SIZE] if self.loader.shares_prefixes else []

    def _is_crowded(self, newcomer: Sequence) -> bool:
        needed = self._blocks_for(newcomer, len(newcomer.tokens))
        return len(self._entries) == self._size.slots or needed > self.pool.available

    @staticmethod
    def _blocks_for(sequence: Sequence, length: int) -> int:
        return blocks_for(length + len(sequence.source))

    def _release_blocks(self, entry: Entry, kept: int) -> None:
        self.pool.release(entry.blocks[kept:])
        del entry.blocks[kept:]

    def _free(self, entry: Entry) -> None:
        self.loader.release(entry.slot)
        self.pool.release(entry.blocks)
        self._checkpoints.truncate(entry, 0)
