"""Hands out the loader's sequences, and keeps finished ones for prompts that begin the same way."""

import contextlib
import itertools
from dataclasses import dataclass

from modules.loaders.contract import Loader
from modules.text.matcher import common_length

_MOST_IDLE = 64


@dataclass(eq=False)
class Track:
    """A run of tokens, of which the loader holds the first `fed`."""

    tokens: list[int]
    source: tuple[int, ...] = ()
    fed: int = 0
    id: int | None = None  # the loader's sequence, while it has one

    def shares_with(self, other: "Track", limit: int) -> int:
        return common_length(self.tokens, other.tokens, limit) if self.source == other.source else 0

    @property
    def size(self) -> int:
        return len(self.tokens) + len(self.source)


class PrefixCache:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._ids = itertools.count()
        self._active: list[Track] = []
        self._idle: list[Track] = []  # least recently used first

    @property
    def used(self) -> int:
        return sum(track.size for track in (*self._active, *self._idle))

    def attach(self, track: Track, reusable: int) -> None:
        """Gives the track a sequence that already holds as many of its first `reusable` tokens as can be had."""
        donors = [(track.shares_with(other, min(reusable, other.fed)), other) for other in (*self._idle, *self._active)]
        length, donor = max(donors, key=lambda pair: pair[0], default=(0, None))
        if donor is not None and donor in self._idle and length and (length == donor.fed or self._is_crowded(track)):
            self._idle.remove(donor)
            track.id, track.fed = donor.id, donor.fed
            self.truncate(track, length)
        else:
            if self._idle and len(self._active) + len(self._idle) >= self._loader.max_sequences:
                self._release(self._idle.pop(0))
            track.id, track.fed = next(self._ids), 0
            if donor is not None and donor.id is not None and length:
                with contextlib.suppress(MemoryError):  # the step that follows reports it
                    track.fed = self._loader.copy(donor.id, track.id, length)
        self._active.append(track)

    def truncate(self, track: Track, length: int) -> None:
        if track.id is not None and length < track.fed:
            track.fed = self._loader.truncate(track.id, length)

    def detach(self, track: Track, keep: bool) -> None:
        """Takes the track's sequence back."""
        if track.id is None:
            return
        self._active.remove(track)
        kept = Track(track.tokens[: track.fed], track.source, track.fed, track.id)
        track.id, track.fed = None, 0
        if not keep or not kept.fed or any(kept.shares_with(other, kept.fed) == kept.fed for other in self._idle):
            self._release(kept)
            return
        self._idle.append(kept)
        if len(self._idle) > _MOST_IDLE:
            self._release(self._idle.pop(0))

    def make_room(self, extra_tokens: int = 0) -> bool:
        """Evicts until the active tracks can grow by so much. False if even an empty cache is too small."""
        excess = self.used + extra_tokens - self._loader.cache_tokens
        while excess > 0 and self._idle:
            excess -= self._idle[0].size
            self._release(self._idle.pop(0))
        return excess <= 0

    def clear(self) -> bool:
        """Evicts every idle track. False if there was none."""
        had_any = bool(self._idle)
        while self._idle:
            self._release(self._idle.pop())
        return had_any

    def check_integrity(self) -> None:
        tracks = [*self._active, *self._idle]
        assert len({track.id for track in tracks} - {None}) == len(tracks), "each track has a sequence of its own"
        assert all(0 <= track.fed <= len(track.tokens) for track in self._active), "only known tokens are fed"
        assert all(0 < track.fed == len(track.tokens) for track in self._idle), "an idle track is whole"
        assert len(tracks) <= self._loader.max_sequences

    def _is_crowded(self, newcomer: Track) -> bool:
        out_of_sequences = len(self._active) + len(self._idle) >= self._loader.max_sequences
        return out_of_sequences or self.used + newcomer.size > self._loader.cache_tokens

    def _release(self, track: Track) -> None:
        assert track.id is not None
        self._loader.release(track.id)
        track.id = None
