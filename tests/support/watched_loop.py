"""An event loop that prints where it was when one of its turns took too long."""

import asyncio
import selectors
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

BLOCKED = "The event loop was blocked"
_LONGEST = 0.25
_SCHEDULING = Path("/proc/thread-self/schedstat")


def _now():
    """Without the time that the thread has waited for a core, which is other tests' doing."""
    return time.monotonic() - (int(_SCHEDULING.read_bytes().split()[1]) / 1e9 if _SCHEDULING.exists() else 0)


class _Selector(selectors.DefaultSelector):
    def __init__(self):
        super().__init__()
        self._began, self._place = _now(), ""
        signal.signal(signal.SIGALRM, self._note_place)

    def _note_place(self, _, frame):
        self._place = "".join(traceback.format_stack(frame)[-12:])

    def select(self, timeout=None):
        signal.setitimer(signal.ITIMER_REAL, 0)
        if (seconds := _now() - self._began) > _LONGEST:
            print(f"{BLOCKED} for {seconds:.2f} s at\n{self._place}", file=sys.stderr, flush=True)
        try:
            return super().select(timeout)
        finally:
            self._began = _now()
            signal.setitimer(signal.ITIMER_REAL, _LONGEST * 0.8)


class WatchedPolicy(asyncio.DefaultEventLoopPolicy):
    def new_event_loop(self):
        if threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGALRM"):
            return asyncio.SelectorEventLoop(_Selector())
        return super().new_event_loop()
