"""What the scheduler asks of a model's cache, whoever keeps the memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from modules.engine.cache.block_pool import BlockPool
from modules.engine.sequence import Chunk, Sequence
from modules.loaders.batch import Batch, Feed
from modules.loaders.contract import Loader, Logits


class KvCache(ABC):
    """A sequence is attached; then in each step it reserves, goes forward and commits; then it is detached."""

    def __init__(self, loader: Loader, blocks: int) -> None:
        self.loader, self.pool = loader, BlockPool(blocks)

    @abstractmethod
    def fits(self, reusable: Mapping[Sequence, int]) -> bool:
        """Whether there is room for all their tokens, if so many of each may come from the cache."""

    @abstractmethod
    def attach(self, sequence: Sequence, reusable: int) -> None:
        """Sets `num_computed` to as many of its first `reusable` tokens as are here already."""

    @abstractmethod
    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Makes room for it to compute up to that length. False if only running sequences are in the way."""

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """Where a chunk should end that may go up to `end`."""
        return end

    def forward(self, chunks: list[Chunk], meanwhile: Callable[[], object] = lambda: None) -> Logits:
        """After an exception each sequence is usable, though it may have to compute more again."""
        try:
            logits = self.loader.forward_while(Batch([self._feed(chunk) for chunk in chunks]), meanwhile)
        except Exception:
            for sequence, _, _ in chunks:
                self._truncate(sequence, sequence.num_computed)
            raise
        for sequence, tokens, _ in chunks:
            sequence.num_computed += len(tokens)
        return logits

    def commit(self, sequence: Sequence, length: int) -> None:
        """What it has computed is right up to that length, and others may reuse it. The rest is dropped."""
        if length < sequence.num_computed:
            self._truncate(sequence, length)
        self._remember(sequence)

    @abstractmethod
    def detach(self, sequence: Sequence, keep: bool) -> None:
        """With `keep`, what it has computed stays for as long as there is room."""

    @abstractmethod
    def evict_all(self) -> bool:
        """Forgets what no attached sequence needs. False if there was nothing."""

    @abstractmethod
    def check_integrity(self) -> None: ...

    @abstractmethod
    def _feed(self, chunk: Chunk) -> Feed: ...

    @abstractmethod
    def _truncate(self, sequence: Sequence, length: int) -> None:
        """`num_computed` becomes that length, or less."""

    @abstractmethod
    def _remember(self, sequence: Sequence) -> None: ...
