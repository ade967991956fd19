"""Runs native code on users' input in a process of its own, so that a crash or a runaway costs only that call."""

import contextlib
import math
import multiprocessing
import sys
import threading
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Generic, TypeVar

import psutil

from modules.processes import become_child

Result = TypeVar("Result")

_POLL_SECONDS = 0.01


class SandboxFailed(Exception):
    """Its message says what the call did, as in "crashed"."""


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
    if not sys.is_finalizing():  # giving its memory back takes a while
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
        """The limits are on what a call adds. `setup` gets its arguments first, and has none."""
        self._function, self._cpu_seconds, self._megabytes, self._setup = function, cpu_seconds, megabytes, setup
        self._lock = threading.Lock()
        self._child: _Child | None = None

    def __call__(self, *arguments: Any) -> Result:
        """Raises what the function raised, or `SandboxFailed`."""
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
        child.pipe.send(arguments)
        seconds, size = child.pipe.recv()
        while not child.pipe.poll(_POLL_SECONDS if math.isfinite(self._cpu_seconds) else None):
            if sum(usage.cpu_times()[:2]) - seconds > self._cpu_seconds:
                self.close()
                raise SandboxFailed(f"took more than {self._cpu_seconds:g} seconds")
            if usage.memory_info().rss - size > self._megabytes * 1e6:
                self.close()
                raise SandboxFailed(f"took more than {self._megabytes} MB")
        return child.pipe.recv()


def _serve(pipe: Connection) -> None:
    become_child()
    with contextlib.suppress(EOFError, OSError):
        (function, setup), usage = pipe.recv(), psutil.Process()
        while True:
            arguments = pipe.recv()
            if setup is not None:
                setup(*arguments)
            pipe.send((sum(usage.cpu_times()[:2]), usage.memory_info().rss))
            try:
                outcome = function(*arguments)
            except Exception as error:
                outcome = error
            pipe.send(outcome)
