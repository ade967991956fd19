"""Reports the progress of a model's load. Reports travel as log records, so loaders need no link to the page."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_logger = logging.getLogger("tiller_progress")


@dataclass(frozen=True)
class Progress:
    stage: str
    percent: int | None = None
    gpu_bytes: int = 0  # the memory that this stage will take on one GPU, if it could manage with less


def report(stage: str, share: float | None = None, gpu_bytes: int = 0) -> None:
    _logger.info(Progress(stage, None if share is None else int(100 * share), gpu_bytes))


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[object], None]) -> None:
        super().__init__()
        self._send, self._last = send, object()

    def emit(self, record: logging.LogRecord) -> None:
        if record.msg != self._last:
            self._last = record.msg
            self._send(record.msg)


@contextmanager
def forwarding(send: Callable[[object], None]) -> Iterator[None]:
    _logger.setLevel(logging.INFO)
    _logger.propagate = False
    _logger.addHandler(handler := _Forwarder(send))
    try:
        yield
    finally:
        _logger.removeHandler(handler)
