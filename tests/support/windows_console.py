"""Runs a Python program on Windows, and does to it what a console does. Wine has no console window to use for that.

`python -m tests.support.windows_console ARGUMENTS` waits for a line on its standard input: `ctrl-c`, `ctrl-break` or
`close`. Anything else, or the end of the input, kills the program but not its children. The last line of the output
says how the program ended.
"""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
import threading
from ctypes import wintypes

import psutil

_EVENTS = {"ctrl-c": 0, "ctrl-break": 1, "close": 2}
_PROCESS_ALL_ACCESS = 0x1FFFFF


def _deliver(event, process):
    """Windows runs a process's handlers by starting a thread in it at `CtrlRoutine`. This waits for that thread."""
    kernel32 = ctypes.WinDLL("kernel32")
    kernel32.OpenProcess.restype = kernel32.CreateRemoteThread.restype = wintypes.HANDLE
    handle = wintypes.HANDLE(kernel32.OpenProcess(_PROCESS_ALL_ACCESS, False, process.pid))
    routine = ctypes.WinDLL("kernelbase").CtrlRoutine
    thread = kernel32.CreateRemoteThread(handle, None, ctypes.c_size_t(0), routine, ctypes.c_void_p(event), 0, None)
    kernel32.WaitForSingleObject(wintypes.HANDLE(thread), 120_000)


def _obey(program, children):
    order = sys.stdin.readline().strip()
    children += program.children(recursive=True)
    if order not in _EVENTS:
        program.kill()
        return
    for process in (*reversed(children), program):  # Windows begins with the youngest.
        _deliver(_EVENTS[order], process)
        if order == "close":
            with contextlib.suppress(psutil.Error):
                process.kill()


def main(arguments):
    streams = {"stdin": subprocess.DEVNULL, "stdout": sys.stdout, "stderr": sys.stderr}
    program, children = subprocess.Popen([sys.executable, *arguments], **streams), []
    threading.Thread(target=_obey, args=(psutil.Process(program.pid), children), daemon=True).start()
    status = program.wait()
    _, survivors = psutil.wait_procs(children, 60)
    for process in survivors:
        process.kill()
    print(f"\n{json.dumps({'status': status, 'children': len(children), 'survivors': len(survivors)})}", flush=True)
    os._exit(0)  # The other thread may still be reading.


if __name__ == "__main__":
    main(sys.argv[1:])
