"""Runs native code on users' input in a child process, so that a crash or a runaway call fails only that call."""

import contextlib
import io
import math
import multiprocessing
import pickle
import sys
import threading
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Generic, TypeVar

import psutil

from modules.processes import become_child, collect_less_often

Result = TypeVar("Result")

_POLL_SECONDS = 0.01
_CHUNK_SIZE = 1 << 18


class SandboxFailed(Exception):
    """A sandboxed call failed. The message is a verb phrase, such as "crashed", for use in a sentence."""


class _PipeFile(io.RawIOBase):
    """Wraps a pipe as a file. `Connection.send` would copy a large upload at once, and block every other thread."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._unread = pipe, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        unread = self._unread or memoryview(self._pipe.recv_bytes())
        size = min(len(buffer), len(unread))
        buffer[:size], self._unread = unread[:size], unread[size:]
        return size

    def write(self, data: Any) -> int:
        view = pickle.PickleBuffer(data).raw()
        for start in range(0, len(view), _CHUNK_SIZE):
            self._pipe.send_bytes(view[start : start + _CHUNK_SIZE])
        return len(view)


def _send(pipe: Connection, value: Any) -> None:
    pickle.dump(value, _PipeFile(pipe))


def _receive(pipe: Connection) -> Any:
    return pickle.load(io.BufferedReader(_PipeFile(pipe)))


class _Child:
    def __init__(self, function: Callable[..., Any], setup: Callable[..., object] | None) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,), name="tiller-sandbox", daemon=True)
        self.process.start()
        self.end = weakref.finalize(self, _kill, self.process)
        theirs.close()
        self.pipe.send((function, setup))


def _kill(process: BaseProcess) -> None:
    process.kill()
    if not sys.is_finalizing():  # A thread waits for the exit, since freeing the process's memory takes a while.
        threading.Thread(target=process.join, daemon=True).start()


class Sandbox(Generic[Result]):
    """Calls `function`, one call at a time. The process starts with the first call, and ends with this object."""

    def __init__(
        self,
        function: Callable[..., Result],
        cpu_seconds: float = math.inf,
        megabytes: float = math.inf,
        setup: Callable[..., object] | None = None,
    ) -> None:
        """The limits apply to what one call uses. `setup` runs before each call, with its arguments and no limits."""
        self._function, self._cpu_seconds, self._megabytes, self._setup = function, cpu_seconds, megabytes, setup
        self._lock = threading.Lock()
        self._child: _Child | None = None

    def __call__(self, *arguments: Any) -> Result:
        """Calls the function in the child process. Raises what the function raised, or `SandboxFailed`."""
        with self._lock:
            try:
                if (child := self._child) is None or not child.process.is_alive():
                    child = self._child = _Child(self._function, self._setup)
                outcome = self._ask(child, arguments)
            except (EOFError, OSError, psutil.Error):
                self.close()
                raise SandboxFailed("crashed") from None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        """Ends the process, and any call that is running. A later call starts another."""
        child, self._child = self._child, None
        if child:
            child.end()

    def _ask(self, child: _Child, arguments: tuple[Any, ...]) -> Result | Exception:
        usage = psutil.Process(child.process.pid)
        _send(child.pipe, arguments)
        seconds, size = child.pipe.recv()
        while not child.pipe.poll(_POLL_SECONDS if math.isfinite(self._cpu_seconds) else None):
            if sum(usage.cpu_times()[:2]) - seconds > self._cpu_seconds:
                self.close()
                raise SandboxFailed(f"took more than {self._cpu_seconds:g} seconds")
            if usage.memory_info().rss - size > self._megabytes * 1e6:
                self.close()
                raise SandboxFailed(f"took more than {self._megabytes} MB")
        return _receive(child.pipe)


def _serve(pipe: Connection) -> None:
    become_child()
    collect_less_often()
    with contextlib.suppress(EOFError, OSError):
        (function, setup), usage = pipe.recv(), psutil.Process()
        while True:
            arguments = _receive(pipe)
            if setup is not None:
                setup(*arguments)
            pipe.send((sum(usage.cpu_times()[:2]), usage.memory_info().rss))
            try:
                outcome = function(*arguments)
            except Exception as error:
                outcome = error
            _send(pipe, outcome)
            del arguments, outcome  # These may be large, and the next call may not come for a long time.
