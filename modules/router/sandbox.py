"""Runs native code on users' input in a process of its own, so that a crash or a runaway costs only that call."""

import contextlib
import multiprocessing
import threading
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Generic, TypeVar

import psutil

from modules.processes import become_child

Result = TypeVar("Result")

_POLL_SECONDS = 0.05


class SandboxFailed(Exception):
    """Its message says what the call did, as in "crashed"."""


class _Child:
    def __init__(self, function: Callable[..., Any]) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(function, theirs), name="tiller-sandbox", daemon=True)
        self.process.start()
        self.end = weakref.finalize(self, _kill, self.process)
        theirs.close()
        self.pipe.recv()  # its start counts against no call


def _kill(process: BaseProcess) -> None:
    process.kill()
    process.join()


class Sandbox(Generic[Result]):
    """Calls `function`, one call at a time. The process starts with the first call, and ends with this object."""

    def __init__(self, function: Callable[..., Result], cpu_seconds: float = 10, megabytes: float = 2000) -> None:
        self._function, self._cpu_seconds, self._megabytes = function, cpu_seconds, megabytes
        self._lock = threading.Lock()
        self._child: _Child | None = None

    def __call__(self, *arguments: Any) -> Result:
        """Raises what the function raised, or `SandboxFailed`."""
        with self._lock:
            if self._child is None or not self._child.process.is_alive():
                self._child = _Child(self._function)
            try:
                outcome = self._ask(self._child, arguments)
            except SandboxFailed:
                self._child.end()
                raise
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        """Ends the process, and any call that is running. A later call starts another."""
        if child := self._child:
            child.end()

    def _ask(self, child: _Child, arguments: tuple[Any, ...]) -> Result | Exception:
        try:
            usage = psutil.Process(child.process.pid)
            before = sum(usage.cpu_times()[:2])
            child.pipe.send(arguments)
            while not child.pipe.poll(_POLL_SECONDS):
                if sum(usage.cpu_times()[:2]) - before > self._cpu_seconds:
                    raise SandboxFailed(f"took more than {self._cpu_seconds:g} seconds")
                if usage.memory_info().rss > self._megabytes * 1e6:
                    raise SandboxFailed(f"took more than {self._megabytes} MB")
            return child.pipe.recv()
        except (EOFError, OSError, psutil.Error):
            raise SandboxFailed("crashed") from None


def _serve(function: Callable[..., Any], pipe: Connection) -> None:
    become_child()
    with contextlib.suppress(EOFError, OSError):
        pipe.send("ready")
        while True:
            arguments = pipe.recv()
            try:
                outcome = function(*arguments)
            except Exception as error:
                outcome = error
            pipe.send(outcome)
