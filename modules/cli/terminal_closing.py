"""Makes closing the terminal's window stop the server as Ctrl-C does, so that the database is closed properly."""

import ctypes
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_CTRL_CLOSE_EVENT = 2

if sys.platform == "win32":

    @contextmanager
    def closing_as_ctrl_c() -> Iterator[None]:
        """Windows ends the process when the handler returns, or after five seconds, so the handler waits."""
        has_stopped = threading.Event()

        @ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_ulong)
        def handle(event: int) -> bool:
            if event != _CTRL_CLOSE_EVENT:
                return False
            signal.raise_signal(signal.SIGINT)
            has_stopped.wait()
            return True

        set_handler = ctypes.WinDLL("kernel32").SetConsoleCtrlHandler
        set_handler(handle, True)
        try:
            yield
        finally:
            has_stopped.set()
            set_handler(handle, False)

else:

    @contextmanager
    def closing_as_ctrl_c() -> Iterator[None]:
        """Turns SIGHUP into Ctrl-C, unless it is ignored, as it is under `nohup`."""

        def handle(*_: object) -> None:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The shell and the kernel each send one.
            signal.raise_signal(signal.SIGINT)

        if (before := signal.getsignal(signal.SIGHUP)) == signal.SIG_DFL:
            signal.signal(signal.SIGHUP, handle)
        try:
            yield
        finally:
            signal.signal(signal.SIGHUP, before)
