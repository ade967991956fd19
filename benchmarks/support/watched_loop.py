"""An event loop that prints where it was when one of its turns took too long."""

import asyncio
import contextlib
import selectors
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from types import FrameType

BLOCKED = "The event loop was blocked"
_LONGEST = 0.25


def _waits() -> dict[Path, float]:
    """Returns the seconds that each thread has waited for a core.

    Other processes cause these waits, and the loop may be waiting on any thread, so they do not count as blocking.
    """
    waits = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError, IndexError):
            waits[path] = int(path.read_bytes().split()[1]) / 1e9
    return waits


class _Selector(selectors.DefaultSelector):
    def __init__(self) -> None:
        super().__init__()
        self._began = self._looked = time.monotonic()
        self._waits, self._place = _waits(), ""
        signal.signal(signal.SIGALRM, self._note_place)

    def _note_place(self, _: int, frame: FrameType | None) -> None:
        self._place = "".join(traceback.format_stack(frame)[-12:])

    def close(self) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)  # The alarm would kill a process that is slow to end.
        super().close()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        signal.setitimer(signal.ITIMER_REAL, 0)
        if (seconds := time.monotonic() - self._began) > _LONGEST:
            seconds -= sum(wait - self._waits.get(thread, 0) for thread, wait in _waits().items())
        if seconds > _LONGEST:
            print(f"{BLOCKED} for {seconds:.2f} s at\n{self._place}", file=sys.stderr, flush=True)
        try:
            return super().select(timeout)
        finally:
            if time.monotonic() - self._looked > _LONGEST / 2:
                self._waits, self._looked = _waits(), time.monotonic()
            self._began = time.monotonic()
            signal.setitimer(signal.ITIMER_REAL, _LONGEST * 0.8)


class WatchedPolicy(asyncio.DefaultEventLoopPolicy):
    def new_event_loop(self) -> asyncio.AbstractEventLoop:
        if threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGALRM"):
            return asyncio.SelectorEventLoop(_Selector())
        return super().new_event_loop()
