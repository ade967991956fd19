"""Keeps what is slow to make from a model's files in the user's cache folder. Losing it only costs time.

An entry is a line of JSON, a pickle, and the pickle's arrays. They are read into huge pages: from a mapped file's small
ones a step took 1.1 to 1.5 times as long.
"""

import contextlib
import hashlib
import json
import logging
import os
import pickle
import shutil
import tempfile
import time
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from modules.native.memory import aligned_bytes

logger = logging.getLogger(__name__)

MAX_BYTES = 32 << 30
_SPARE_BYTES = 2 << 30  # are left free on the disk
_ALIGNMENT = 64
_ABANDONED_AFTER = 3600  # seconds without a write


def folder() -> Path:
    return platformdirs.user_cache_path("tiller", appauthor=False) / "models"


def _checksum(data: Any) -> int:
    """A sum, because a hash of gigabytes would take longer than all the rest of a start."""
    values = np.frombuffer(data, np.uint8)
    whole = len(values) // 8 * 8
    return int(values[:whole].view(np.uint64).sum()) + int(values[whole:].sum())


def _code_digest() -> str:
    """It stands for the format's version: no entry outlives the code or the libraries that made it."""
    digest, modules = hashlib.sha256(), Path(__file__).parents[1]
    for path in sorted(path for part in ("loaders", "native", "text") for path in (modules / part).rglob("*.py")):
        digest.update(path.read_bytes())
    return f"{digest.hexdigest()} {version('transformers')}"


class Entry:
    def __init__(self, files: Iterable[Path], *facts: object) -> None:
        """`files` are what it is made from, and `facts` say how."""
        self._files = sorted(str(path) for path in files)
        self._path = folder() / hashlib.sha256(repr((self._files, facts)).encode()).hexdigest()[:32]
        self._stamp = [_code_digest(), *([each.st_size, each.st_mtime_ns] for each in map(os.stat, self._files))]

    def load(self) -> Any:
        """None if it is missing, stale or damaged."""
        try:
            with self._path.open("rb") as file:
                header = json.loads(file.readline())
                if header["stamp"] != self._stamp:
                    return None
                data, parts = aligned_bytes(os.fstat(file.fileno()).st_size), []
                for size, checksum in header["parts"]:
                    parts.append(data[file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR) :][:size].data)
                    if file.readinto(parts[-1]) != size or _checksum(parts[-1]) != checksum:
                        raise ValueError
            value = pickle.loads(parts[0], buffers=parts[1:])
        except OSError:
            return None
        except Exception:
            logger.warning("%s is damaged, and is made again", self._path)
            return None
        with contextlib.suppress(OSError):
            self._path.touch()
        return value

    def store(self, value: object) -> None:
        buffers: list[pickle.PickleBuffer] = []
        parts = [memoryview(pickle.dumps(value, 5, buffer_callback=buffers.append)), *(each.raw() for each in buffers)]
        header = {"files": self._files, "stamp": self._stamp, "parts": [(len(p), _checksum(p)) for p in parts]}
        try:
            _make_room(sum(len(part) + _ALIGNMENT for part in parts), self._path)
            with tempfile.TemporaryDirectory(dir=folder()) as unfinished:
                with (written := Path(unfinished, "entry")).open("wb") as file:
                    file.write(json.dumps(header).encode() + b"\n")
                    for part in parts:
                        file.write(bytes(-file.tell() % _ALIGNMENT))
                        file.write(part)
                written.replace(self._path)
        except OSError as error:
            logger.warning("Nothing is kept in %s for a quicker start: %s", folder(), error.strerror or error)


def _make_room(size: int, replaced: Path) -> None:
    """Entries of models that are gone go first, then the least recently used."""
    if size > MAX_BYTES:
        raise OSError(f"it holds at most {MAX_BYTES >> 30} GB")
    folder().mkdir(parents=True, exist_ok=True)
    for path in sorted(folder().iterdir(), key=os.path.getmtime, reverse=True):
        if path.is_dir():
            if time.time() - max(map(os.path.getmtime, [path, *path.iterdir()])) > _ABANDONED_AFTER:
                shutil.rmtree(path)
        elif path == replaced or not _has_its_model(path):
            path.unlink()
    entries = sorted(filter(Path.is_file, folder().iterdir()), key=os.path.getmtime)
    while size + sum(map(os.path.getsize, entries)) > MAX_BYTES:
        entries.pop(0).unlink()
    if shutil.disk_usage(folder()).free < size + _SPARE_BYTES:
        raise OSError("the disk is nearly full")


def _has_its_model(entry: Path) -> bool:
    with entry.open("rb") as file, contextlib.suppress(ValueError, KeyError, TypeError):
        return all(map(os.path.exists, json.loads(file.readline())["files"]))
    return False
