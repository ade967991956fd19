"""Looks after Numba's cache: deletes the kernels of earlier versions, and damaged files, which could crash it."""

import contextlib
import logging
import os
import pickle
import re
import shutil
import time
import zlib
from pathlib import Path

import numba
import psutil

from modules.native.compiler import kernels_folder

logger = logging.getLogger(__name__)

# The folders that hold kernels. The user's own NUMBA_CACHE_DIR may hold others.
_OURS = ("cpu", "kernels", "torch_common", "native", "sampling")
_IN_USE = "in-use-by-"  # A marker file has this prefix, followed by a process's id.
_KEPT_FOR = 7 * 86_400  # seconds since another version's kernels were last used
_MOST_VERSIONS, _SURPLUS_KEPT_FOR = 4, 3600  # With more than that many other versions, the older ones go sooner.


def clean_kernel_cache() -> None:
    if (own := Path(numba.config.CACHE_DIR)).parent == kernels_folder():
        with contextlib.suppress(OSError):
            own.mkdir(parents=True, exist_ok=True)
            (own / f"{_IN_USE}{os.getpid()}").touch()
        _remove_other_versions(own)
    _remove_damaged_files()


def _remove_other_versions(own: Path) -> None:
    """Several versions may be installed side by side, so one stays while it runs or has run lately."""
    unused = []
    for folder in own.parent.glob("*"):
        with contextlib.suppress(OSError):  # Another process may be cleaning up too.
            if not re.fullmatch("[0-9a-f]{16}", folder.name) or folder.is_symlink():
                continue
            marks = list(folder.glob(f"{_IN_USE}*"))
            ended = [mark for mark in marks if not _is_running(mark.name.removeprefix(_IN_USE))]
            if folder == own:
                for mark in ended:
                    mark.unlink()
            elif ended == marks:
                unused.append((time.time() - _last_use(folder), folder))
    for rank, (age, folder) in enumerate(sorted(unused)):
        if age > (_KEPT_FOR if rank < _MOST_VERSIONS else _SURPLUS_KEPT_FOR):
            shutil.rmtree(folder, ignore_errors=True)


def _is_running(process: str) -> bool:
    return process.isdecimal() and psutil.pid_exists(int(process))


def _last_use(folder: Path) -> float:
    """Earlier releases leave no mark, but they read their files at each start."""
    files = (path.stat() for path in folder.rglob("*") if path.is_file())
    return max((max(status.st_mtime, status.st_atime) for status in files), default=folder.stat().st_mtime)


def _remove_damaged_files() -> None:
    """Deletes damaged files, which Numba then compiles again. Compiled code gets a checksum when it is first seen."""
    for path in (path for name in _OURS for path in Path(numba.config.CACHE_DIR).glob(f"{name}_*/*.nb[ic]")):
        seal = path.with_suffix(".crc")
        with contextlib.suppress(OSError):
            checksum = str(zlib.crc32(path.read_bytes())).encode()
            is_sealed = path.suffix == ".nbc" and seal.exists()
            if not (seal.read_bytes() == checksum if is_sealed else _unpickles(path)):
                logger.warning("%s is damaged, and is compiled again", path)
                seal.unlink(missing_ok=True)
                path.unlink()
            elif path.suffix == ".nbc" and not is_sealed:
                seal.write_bytes(checksum)


def _unpickles(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            for _ in range(2 if path.suffix == ".nbi" else 1):  # An index file begins with Numba's version.
                pickle.load(file)
        except Exception:
            return False
    return True
