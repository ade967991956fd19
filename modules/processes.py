"""What each of the server's child processes does first."""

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
