"""Kills a backup, a restore or an upgrade at many moments, and prints the state that each leaves.

It forks, so it runs as a program of its own: `python -m tests.support.killing WORK FOLDER`.
"""

import contextlib
import io
import itertools
import json
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

from modules.cli.backups import backup_command, restore_command
from modules.data_folder.folder import DataFolder
from modules.data_folder.opening import open_database
from modules.data_folder.snapshots import list_snapshots
from tests.support.folders import digest_of, state_of

MOMENTS = 100
_CHANGES = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "sqlite3.connect")


def _run(work, steps=None, seconds=None):
    """Kills it before its so-manyeth use of a file, or after that long, inside SQLite too. True if it was killed."""
    if not (child := os.fork()):
        count = itertools.count()
        sys.addaudithook(lambda event, _: event in _CHANGES and next(count) == steps and signal.raise_signal(9))
        with contextlib.redirect_stdout(io.StringIO()):
            work()
        os._exit(0)
    if seconds is not None:
        time.sleep(seconds)
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


def _opened(path):
    open_database(DataFolder(path)).close()
    return digest_of(state_of(path))


def main(name, folder):
    """`folder` holds `before`, a data folder; and `other.zip`, a backup of another."""
    data, target, rng = folder / "data", folder / "target.zip", random.Random(0)

    def restored():
        restore_command([str(target), "--data-dir", str(folder / "restored")])
        return _opened(folder / "restored")

    def with_what_was_replaced():
        state = _opened(data)
        return [state, *(digest_of(state_of(each.path)) for each in list_snapshots(DataFolder(data)))]

    work, outcome = {
        "backup": (lambda: backup_command([str(target), "--data-dir", str(data)]), lambda: [_opened(data), restored()]),
        "restore": (lambda: restore_command([str(target), "--data-dir", str(data)]), with_what_was_replaced),
        "upgrade": (lambda: _opened(data), lambda: [_opened(data), digest_of(state_of(data, "tiller-version-4.db"))]),
    }[name]

    def trial(**moment):
        for path in (data, folder / "restored", folder / ".target.zip.part"):
            shutil.rmtree(path, ignore_errors=True)
        shutil.copytree(folder / "before", data)
        shutil.copy(folder / "other.zip", target)
        started = time.perf_counter()
        was_killed, seconds = _run(work, **moment), time.perf_counter() - started
        with contextlib.redirect_stdout(io.StringIO()):
            state = outcome()
        print(json.dumps({"was_killed": was_killed, "state": state}), flush=True)
        return was_killed, seconds

    whole = min(trial()[1] for _ in range(2))
    kills = next(steps for steps in itertools.count() if not trial(steps=steps)[0])
    for _ in range(max(MOMENTS - kills, MOMENTS // 4)):
        while not trial(seconds=rng.uniform(0, whole))[0]:
            whole *= 0.95


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
