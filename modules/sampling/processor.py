"""What a stage of the sampler is, and what it may read."""

from collections.abc import Sequence

import numpy as np

from modules.sampling import chance
from modules.sampling.candidates import Candidates
from modules.sampling.kernels import Ids


class Context:
    """One reply's tokens so far, after those of its prompt."""

    def __init__(self, prompt: Sequence[int], token_bytes: Sequence[bytes], end_tokens: frozenset[int]) -> None:
        self.token_bytes = token_bytes
        self.end_tokens = end_tokens
        self.prompt_length = len(prompt)
        self._length = len(prompt)
        self._buffer: Ids = np.empty(len(prompt) + 256, np.int32)
        self._buffer[: len(prompt)] = prompt
        self._seed = (0, 0)
        self._keys: dict[str, int] = {}

    @property
    def tokens(self) -> Ids:
        """The prompt and the reply. Read it, never write to it."""
        return self._buffer[: self._length]

    @property
    def reply_length(self) -> int:
        return self._length - self.prompt_length

    def random(self, purpose: str) -> float:
        """A number in (0, 1) fixed by the seed, the choice, the position in the reply and `purpose`."""
        return chance.uniform(self._key(purpose), self.reply_length)

    def _key(self, purpose: str) -> int:
        if purpose not in self._keys:
            self._keys[purpose] = chance.stream_key(*self._seed, purpose)
        return self._keys[purpose]

    def _append(self, token: int) -> None:
        if self._length == len(self._buffer):
            self._buffer = np.concatenate([self._buffer, self._buffer])
        self._buffer[self._length] = token
        self._length += 1


class Processor:
    """One stage, with its state for one reply. The context is up to date whenever it is called."""

    def apply(self, candidates: Candidates) -> None:
        """Changes this step's candidates and nothing else: the step may never be committed."""

    def accept(self, token: int) -> None:
        """A token was added to the reply."""

    def rewind(self, reply_length: int) -> None:
        """The reply was cut back to this many tokens."""


class EndReply(Exception):
    """Raised by `apply` to end the reply here. Its message is reported as the reason."""


class DeadEnd(Exception):
    """The hard rules allow no token at this position."""
