"""A small model that follows the replies and guesses ahead of them."""

import time

from modules.engine.drafts.costs import StepCosts
from modules.engine.prefix_cache import PrefixCache, Track
from modules.engine.sequence import Sequence
from modules.errors import LoadError
from modules.loaders.contract import Feed, Loader, ModelInfo
from modules.text.matcher import common_length


class DraftModel:
    def __init__(self, loader: Loader, main: ModelInfo) -> None:
        info = loader.info
        # Two sizes of one model may pad the vocabulary differently.
        ours, theirs = ([data for data in one.vocabulary.token_bytes if data] for one in (main, info))
        if ours != theirs or main.decoder_start != info.decoder_start:
            raise LoadError(f"The draft model {info.name} does not have the vocabulary of {main.name}.")
        if not loader.can_rollback:
            raise LoadError(f"{info.name} cannot be a draft model, because its cache cannot go back.")
        self._loader, self._cache = loader, PrefixCache(loader)
        self._size = min(len(main.vocabulary), len(info.vocabulary))
        self._tracks: dict[Sequence, Track] = {}
        self.costs = StepCosts()

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """A sequence gets no guesses while the model is still catching up on its prompt."""
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in wanted}
        following = [sequence for sequence, count in wanted.items() if self._follow(sequence, count)]
        if not self._cache.make_room(sum(wanted.values())):
            for sequence in list(self._tracks):
                self.forget(sequence)
            return drafts
        while following:
            tracks = [self._tracks[sequence] for sequence in following]
            feeds = [self._next_feed(track) for track in tracks]
            started = time.perf_counter()
            tokens = iter(self._loader.forward(feeds)[:, : self._size].argmax(1).tolist())
            if all(len(feed.tokens) <= 2 for feed in feeds):
                self.costs.note(len(feeds), time.perf_counter() - started)
            for sequence, track, feed in zip(following, tracks, feeds, strict=True):
                track.fed += len(feed.tokens)
                if feed.rows:
                    track.tokens.append(next(tokens))
                    drafts[sequence].append(track.tokens[-1])
            following = [sequence for sequence in following if 0 < len(drafts[sequence]) < wanted[sequence]]
        return drafts

    def forget(self, sequence: Sequence, keep_cache: bool = True) -> None:
        if track := self._tracks.pop(sequence, None):
            self._cache.detach(track, keep_cache)

    def _follow(self, sequence: Sequence, count: int) -> bool:
        real = sequence.tracks[0]
        if len(real.tokens) + count > self._loader.info.context_size:
            return False
        if track := self._tracks.get(sequence):
            self._cache.truncate(track, common_length(track.tokens, real.tokens, len(real.tokens) - 1))
            track.tokens = list(real.tokens)
        else:
            self._tracks[sequence] = track = Track(list(real.tokens), real.source)
            self._cache.attach(track, len(track.tokens) - 1)
        return True

    def _next_feed(self, track: Track) -> Feed:
        assert track.id is not None
        tokens = track.tokens[track.fed : track.fed + self._loader.mixed_prefill_chunk]
        return Feed(track.id, track.fed, tokens, int(track.fed + len(tokens) == len(track.tokens)), track.source)
