"""The cache of a loader that holds only the memory behind the pool's block numbers."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from modules.engine.cache.base import KvCache
from modules.engine.sequence import EXACT, Chunk, Sequence
from modules.loaders.batch import BLOCK_SIZE, Feed, blocks_for
from modules.loaders.contract import PagedLoader

_DONORS = 32


@dataclass
class _Table:
    blocks: list[int]
    published: int  # the full blocks at its start that others can find
    source_blocks: list[int] = field(default_factory=list)


class PagedCache(KvCache):
    """An encoder-decoder's blocks depend on its whole source, so they are never published."""

    loader: PagedLoader

    def __init__(self, loader: PagedLoader, blocks: int) -> None:
        super().__init__(loader, blocks)
        self._tables: dict[Sequence, _Table] = {}
        self._recent: deque[Sequence] = deque(maxlen=_DONORS)  # copies of sequences that have left, newest first

    def fits(self, reusable: Mapping[Sequence, int]) -> bool:
        needed = 0
        for sequence, limit in reusable.items():
            blocks, length = self.pool.match(sequence.cache_keys(0, limit), sequence.may_shift)
            held_anyway = sum(self.pool.references(block) > 0 for block in blocks[: length // BLOCK_SIZE])
            needed += blocks_for(len(sequence.tokens)) + blocks_for(len(sequence.source)) - held_anyway
        return needed <= self.pool.available

    def _attach(self, sequence: Sequence, reusable: int) -> None:
        blocks, sequence.num_computed = self._match(sequence, reusable)
        shifted = (index * BLOCK_SIZE for index, block in enumerate(blocks) if self.pool.is_shifted(block))
        sequence.exact_length = next(shifted, EXACT)
        self.pool.retain(blocks)
        self._tables[sequence] = _Table(blocks, sequence.num_computed // BLOCK_SIZE)

    def reserve(self, sequence: Sequence, length: int) -> bool:
        table, pool = self._tables[sequence], self.pool
        index, offset = divmod(sequence.num_computed, BLOCK_SIZE)
        if offset and not pool.is_writable(table.blocks[index], offset):
            if not pool.available and pool.references(table.blocks[index]) > 1:
                return False
            self._copy_on_write(sequence, table.blocks, index)
        if offset and length <= len(table.blocks) * BLOCK_SIZE:
            return True
        for blocks, tokens in ((table.blocks, length), (table.source_blocks, len(sequence.source))):
            while len(blocks) * BLOCK_SIZE < tokens:
                if not pool.available:
                    return False
                blocks.append(pool.allocate())
        return True

    def _detach(self, sequence: Sequence, keep: bool) -> None:
        if keep:
            self._remember(sequence)
            self._publish_tail(sequence)
            tokens = sequence.tokens[: min(sequence.num_computed, sequence.plain_length)]
            self._recent.appendleft(Sequence(tokens, cache_salt=sequence.cache_salt))
        table = self._tables.pop(sequence)
        self.pool.release(table.blocks + table.source_blocks)

    def evict_all(self) -> bool:
        return self.pool.evict_all()

    def check_integrity(self, is_idle: bool = False) -> None:
        assert not (is_idle and self._tables), "nothing is held"
        tables = self._tables.values()
        self.pool.check_integrity([block for table in tables for block in table.blocks + table.source_blocks])
        for sequence, table in self._tables.items():
            assert table.published * BLOCK_SIZE <= sequence.num_computed <= len(table.blocks) * BLOCK_SIZE

    def _match(self, sequence: Sequence, reusable: int) -> tuple[list[int], int]:
        for other in self._tables:  # a block that is still filling is published only when it may be wanted
            self._publish_tail(other)
        return self.pool.match(sequence.cache_keys(0, reusable), sequence.may_shift)

    def _prefix_length(self, sequence: Sequence, reusable: int) -> int:
        return self._match(sequence, reusable)[1]

    def _donors(self, cache_salt: str) -> Iterator[Feed]:
        for donor in self._recent:
            if donor.cache_salt == cache_salt:
                blocks, length = self.pool.match(donor.cache_keys(0, len(donor.tokens)), may_shift=True)
                yield Feed(donor.tokens[:length], 0, 0, blocks)

    def _feed(self, chunk: Chunk) -> Feed:
        table = self._tables[chunk.sequence]
        return chunk.feed(table.blocks, 0, table.source_blocks)

    def _truncate(self, sequence: Sequence, length: int) -> None:
        table, sequence.num_computed = self._tables[sequence], length
        self.pool.release(table.blocks[blocks_for(length) :])
        del table.blocks[blocks_for(length) :]
        table.published = min(table.published, length // BLOCK_SIZE)

    def _remember(self, sequence: Sequence) -> None:
        table = self._tables[sequence]
        while table.published < sequence.num_computed // BLOCK_SIZE and not sequence.source:
            self._publish_next(sequence, table)
            table.published += 1

    def _publish_tail(self, sequence: Sequence) -> None:
        table = self._tables[sequence]
        if 0 < sequence.num_computed - table.published * BLOCK_SIZE < BLOCK_SIZE and not sequence.source:
            self._publish_next(sequence, table)

    def _publish_next(self, sequence: Sequence, table: _Table) -> None:
        index, blocks = table.published, table.blocks
        tokens = sequence.cache_keys(index * BLOCK_SIZE, min((index + 1) * BLOCK_SIZE, sequence.num_computed))
        is_shifted = index >= sequence.exact_length // BLOCK_SIZE
        blocks[index] = self.pool.publish(blocks[index], blocks[index - 1] if index else None, tokens, is_shifted)

    def _copy_on_write(self, sequence: Sequence, blocks: list[int], index: int) -> None:
        original = blocks[index]
        self.pool.release([original])
        blocks[index] = self.pool.allocate()  # the original itself, if nothing else is left to evict
        try:
            if blocks[index] != original:
                self.loader.copy_block(original, blocks[index])
        except MemoryError:  # the step that follows reports it
            sequence.num_computed = index * BLOCK_SIZE
