"""What Tiller's processes do first and last."""

import gc
import io
import multiprocessing
import os
import signal
import sys
import threading
from typing import NoReturn


def become_child() -> None:
    """Leaves the terminal's signals, which reach all its processes, to the server; and ends when the server does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "win32":
        import msvcrt

        signal.signal(signal.SIGBREAK, signal.SIG_IGN)
        msvcrt.SetErrorMode(msvcrt.SEM_NOGPFAULTERRORBOX)  # A crash would otherwise wait behind a dialog box.
    else:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    write_utf8()
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


def exit_at_once(status: int) -> NoReturn:
    """For a program that has used a GPU through llama.cpp. With Vulkan on NVIDIA's driver, a usual exit crashes."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def write_utf8() -> None:
    """On Windows, Python writes to a pipe or a file in a legacy code page, which cannot spell most scripts."""
    if sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def collect_less_often() -> None:
    """At Python's own threshold, the garbage collector takes a good part of a start."""
    gc.set_threshold(50_000)
