"""What Tiller's processes do first and last."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from typing import NoReturn


def become_child() -> None:
    """Leaves Ctrl-C, which reaches the whole process group, to the server; and ends when the server does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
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


def collect_less_often() -> None:
    """At Python's own threshold, the garbage collector takes a good part of a start."""
    gc.set_threshold(50_000)
