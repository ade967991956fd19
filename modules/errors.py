"""Errors whose message is written for the user."""

import difflib
from collections.abc import Iterable


class TillerError(Exception):
    """An error whose message is shown to the user as it is, without a traceback."""


class BadRequest(TillerError):
    """The request itself is wrong, and `field` says where."""

    def __init__(self, field: str, problem: str, code: str = "invalid_value") -> None:
        super().__init__(field, problem, code)
        self.field, self.problem, self.code = field, problem, code

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


class Unavailable(TillerError):
    """No model can serve the request just now."""


class Overloaded(TillerError):
    """Too many requests are waiting already."""


class GenerationFailed(TillerError):
    """A request that was accepted could not be finished."""


class TooCostly(BadRequest, GenerationFailed):
    """A request exceeded a limit that could only be detected while it ran."""


class StorageError(TillerError):
    """A user's file could not be read or written."""


class Stale(TillerError):
    """The page tried to change something that has changed since the page read it."""


class LoadError(TillerError):
    """A model or an extension could not be loaded."""


class OutOfGpuMemory(LoadError):
    """The load may succeed with less of the model on the GPU."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A hint to append to a message about a misspelt name; empty if nothing is close."""
    close = difflib.get_close_matches(name[:100], list(known), n=1, cutoff=0.75)
    return f" (did you mean {close[0]}?)" if close else ""
