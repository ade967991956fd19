"""What the server's processes do first."""

import gc
import multiprocessing
import os
import signal
import threading


def become_child() -> None:
    """Leaves Ctrl-C, which reaches the whole process group, to the server; and ends when the server does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


def collect_less_often() -> None:
    """At Python's own threshold, the garbage collector takes a good part of a start."""
    gc.set_threshold(50_000)
