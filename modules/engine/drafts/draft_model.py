"""A small model that follows the replies and guesses ahead of them.

It samples with the reply's own settings and random numbers. Where the two models agree on the odds, it then draws the
same token, however unlikely.
"""

import time
from collections.abc import Callable

import numpy as np

from modules.engine.cache.base import KvCache
from modules.engine.drafts.costs import StepCosts
from modules.engine.group import SequenceGroup
from modules.engine.messages import Submit
from modules.engine.sequence import Chunk, Sequence
from modules.loaders.contract import Logits, ModelInfo
from modules.loaders.siblings import check_draft_model
from modules.sampling.chain import Chain
from modules.text.matcher import common_length


class DraftModel:
    def __init__(self, cache: KvCache, main: ModelInfo, new_chain: Callable[[Submit], Chain]) -> None:
        loader = cache.loader
        check_draft_model(loader, main)
        self._loader, self._cache = loader, cache
        self._size, self._new_chain = len(main.vocabulary), new_chain
        self._chains: dict[SequenceGroup, Chain] = {}
        self._sequences: dict[SequenceGroup, Sequence] = {}
        self.costs = StepCosts()

    def propose(self, wanted: dict[SequenceGroup, int]) -> dict[SequenceGroup, list[int]]:
        """A group gets no guesses while the model is still catching up on its prompt."""
        drafts: dict[SequenceGroup, list[int]] = {group: [] for group in wanted}
        following = [group for group, count in wanted.items() if self._follow(group, count)]
        while following:
            chunks = [self._next_chunk(self._sequences[group]) for group in following]
            started = time.perf_counter()
            logits = iter(self._cache.forward(chunks))
            for group, (sequence, _, rows, _) in zip(following, chunks, strict=True):
                if rows:
                    if not drafts[group] and wanted[group] > 1:  # The real text ends here, and guesses follow.
                        self._cache.checkpoint_before_draft(sequence)
                    sequence.tokens.append(self._guess(group, drafts[group], next(logits)))
                    drafts[group].append(sequence.tokens[-1])
            if all(len(chunk.tokens) <= 2 for chunk in chunks):
                self.costs.note(len(chunks), time.perf_counter() - started)
            following = [group for group in following if 0 < len(drafts[group]) < wanted[group]]
        return drafts

    def forget(self, group: SequenceGroup, keep_cache: bool = True) -> None:
        self._chains.pop(group, None)
        if sequence := self._sequences.pop(group, None):
            self._cache.detach(sequence, keep_cache)

    def _guess(self, group: SequenceGroup, draft: list[int], logits: Logits) -> int:
        if group not in self._chains:
            self._chains[group] = self._new_chain(group.submit)
        if len(logits) < self._size:  # Two sizes of one model may pad the vocabulary differently.
            logits = np.pad(logits, (0, self._size - len(logits)), constant_values=-np.inf)
        return self._chains[group].guess(group.chain.reply + draft, logits[: self._size])

    def _follow(self, group: SequenceGroup, count: int) -> bool:
        """Brings the draft model's sequence up to date. Returns False if it has no room for `count` guesses."""
        real = group.sequences[0]
        length = len(real.tokens)
        if length + count > self._loader.info.context_size:
            return False
        if sequence := self._sequences.get(group):
            self._cache.commit(sequence, common_length(sequence.tokens, real.tokens, length - 1))
            sequence.tokens = list(real.tokens)
        else:
            sequence = Sequence(list(real.tokens), real.source, cache_salt=real.cache_salt)
            if not self._cache.fits({sequence: length - 1}):
                return False
            self._cache.attach(sequence, length - 1)
            self._sequences[group] = sequence
        if not self._cache.reserve(sequence, length + count):
            self.forget(group)
        return group in self._sequences

    def _next_chunk(self, sequence: Sequence) -> Chunk:
        end = sequence.num_computed + self._loader.mixed_prefill_chunk
        return Chunk(sequence, sequence.tokens[sequence.num_computed : end], int(end >= len(sequence.tokens)))
