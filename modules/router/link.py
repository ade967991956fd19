"""The connection between the router and a worker."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

from modules.engine.messages import Command, Load, LoadFailed, Ready, StepOutput
from modules.engine.process import WorkerProcess
from modules.progress import Progress


@dataclass(frozen=True)
class Lost:
    """The worker is gone without having been closed."""

    why: str


WorkerEvent = Progress | Ready | LoadFailed | StepOutput | Lost
Listener = Callable[[WorkerEvent], None]


class Link(Protocol):
    """A connection to a worker. It is made on the event loop, and calls its `Listener` there until it is closed."""

    def send(self, messages: list[Command]) -> None:
        """Sends messages to the worker without blocking."""

    def close(self) -> asyncio.Future[None]:
        """Stops the worker without blocking. The future is done when the worker's memory is free."""


class ProcessLink:
    def __init__(self, load: Load, listener: Listener, worker: WorkerProcess | None = None) -> None:
        self._worker = worker = worker or WorkerProcess()
        self._process, self._to_worker, self._from_worker = worker.process, worker.to_worker, worker.from_worker
        self._listener, self._loop, self._closed = listener, asyncio.get_running_loop(), False
        # Sending needs a thread, since the pipe can block while the worker is in a step.
        self._sender = ThreadPoolExecutor(1)
        self._sender.submit(self._to_worker.send, load)
        threading.Thread(target=self._receive, daemon=True).start()

    def send(self, messages: list[Command]) -> None:
        self._sender.submit(self._to_worker.send, messages)

    def close(self) -> asyncio.Future[None]:
        self._closed = True
        self._process.kill()
        return self._loop.run_in_executor(None, self._reap)

    def _reap(self) -> None:
        self._worker.kill()
        self._sender.shutdown(cancel_futures=True)
        self._to_worker.close()

    def _receive(self) -> None:
        with self._from_worker, contextlib.suppress(RuntimeError):  # RuntimeError means that the event loop has closed.
            try:
                while True:
                    self._loop.call_soon_threadsafe(self._deliver, self._from_worker.recv())
            except (EOFError, OSError):
                self._loop.call_soon_threadsafe(self._deliver, self._exit())

    def _deliver(self, event: WorkerEvent) -> None:
        if not self._closed:
            self._listener(event)

    def _exit(self) -> Lost:
        self._process.join(1)
        code = self._process.exitcode
        return Lost("it was killed, perhaps for lack of memory" if code == -9 else f"it exited with code {code}")
