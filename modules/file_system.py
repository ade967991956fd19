"""Moves, deletes and flushes files with the same outcome on Linux, Windows and macOS."""

import contextlib
import os
import shutil
import stat
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

_PAUSES = (0.01, 0.03, 0.1, 0.3, 0.6, 1.0)  # seconds between the tries at a file that is in use


def _retry_while_in_use(action: Callable[[], object]) -> None:
    """Windows neither moves nor deletes a file that is open, nor a folder that holds one.

    Virus scanners, search indexers and Tiller's own readers keep a file open only briefly, so it is worth a short wait.
    """
    for pause in _PAUSES if sys.platform == "win32" else ():
        with contextlib.suppress(PermissionError):
            action()
            return
        time.sleep(pause)
    action()


def move(source: Path, target: Path) -> Path:
    """Renames a file or a folder in one step, and returns `target`. A file of that name is replaced."""
    _retry_while_in_use(lambda: os.replace(source, target))
    return target


def remove_file(path: Path) -> None:
    _remove(os.unlink, path)


def remove_folder(path: Path, ignore_errors: bool = False) -> None:
    def try_again(function: Callable[..., Any], name: str, failure: tuple[Any, BaseException, Any]) -> None:
        with contextlib.suppress(OSError) if ignore_errors else contextlib.nullcontext():
            if sys.platform != "win32" or function not in (os.unlink, os.rmdir):
                raise failure[1]
            _remove(function, Path(name))

    shutil.rmtree(path, onerror=try_again)


def _remove(function: Callable[[Path], object], path: Path) -> None:
    # Windows refuses to delete read-only files, such as those that Git keeps in an extension's folder.
    if sys.platform == "win32" and not path.is_symlink() and not os.access(path, os.W_OK):
        path.chmod(stat.S_IWRITE)
    _retry_while_in_use(lambda: function(path))


def is_link(path: Path) -> bool:
    """Whether the path is a symbolic link or a Windows junction, which `is_symlink` does not recognise."""
    if sys.platform == "win32" and os.path.lexists(path):
        return path.lstat().st_reparse_tag in (stat.IO_REPARSE_TAG_SYMLINK, stat.IO_REPARSE_TAG_MOUNT_POINT)
    return path.is_symlink()


def flush_to_disk(descriptor: int) -> None:
    """The file must be open for writing. On macOS, `fsync` alone leaves the data in the drive's own cache."""
    os.fsync(descriptor)
    if sys.platform == "darwin":
        import fcntl

        with contextlib.suppress(OSError):  # Network drives do not support F_FULLFSYNC.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
