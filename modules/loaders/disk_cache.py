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
_SPARE_BYTES = 2 << 30  # This much of the disk is left free.
_ALIGNMENT = 64
_ABANDONED_AFTER = 3600  # seconds without a write
_DAY = 86_400
_KEPT_FOR, _OTHERS_KEPT_FOR = 90 * _DAY, 7 * _DAY  # since an entry was last used, by this version or by another
_SUPERSEDED_AFTER = _DAY  # Another version's entry goes sooner once this version has made its own.


def folder() -> Path:
    return platformdirs.user_cache_path("tiller", appauthor=False) / "models"


def _checksum(data: Any) -> int:
    """The checksum is a plain sum, because hashing gigabytes would take longer than the rest of a start."""
    values = np.frombuffer(data, np.uint8)
    whole = len(values) // 8 * 8
    return int(values[:whole].view(np.uint64).sum()) + int(values[whole:].sum())


def _code_digest() -> str:
    """This digest acts as the format's version, so an entry is read only by the code and libraries that made it."""
    digest, modules = hashlib.sha256(), Path(__file__).parents[1]
    parts = ("kernels", "loaders", "models", "native", "text")
    for path in sorted(path for part in parts for path in (modules / part).rglob("*.py")):
        digest.update(path.read_bytes())
    digest.update(version("transformers").encode())
    return digest.hexdigest()[:16]


def _file_stamps(files: Iterable[str]) -> list[list[int]]:
    return [[each.st_size, each.st_mtime_ns] for each in map(os.stat, files)]


class Entry:
    def __init__(self, files: Iterable[Path], *facts: object) -> None:
        """An entry is identified by the `files` that it is made from, and by `facts` about how it is made."""
        self._files = sorted(str(path) for path in files)
        key, code = hashlib.sha256(repr((self._files, facts)).encode()).hexdigest()[:32], _code_digest()
        # The suffix keeps two installed versions from overwriting each other's entries.
        self._path = folder() / f"{key}.{code}"
        self._stamp = [code, *_file_stamps(self._files)]

    def load(self) -> Any:
        """Returns the stored value, or None if the entry is missing, stale or damaged."""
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


def remove_stale_entries(replaced: Path | None = None) -> None:
    """Deletes entries whose model has gone or changed, those that nobody has used for long, and unfinished ones."""
    code = _code_digest()
    for path in folder().glob("*"):
        with contextlib.suppress(OSError):  # Another process may be cleaning up too.
            if path.is_dir():
                if time.time() - max(map(os.path.getmtime, [path, *path.iterdir()])) > _ABANDONED_AFTER:
                    shutil.rmtree(path)
                continue
            is_own, is_superseded = path.suffix == f".{code}", replaced and path.stem == replaced.stem
            kept_for = _KEPT_FOR if is_own else _SUPERSEDED_AFTER if is_superseded else _OTHERS_KEPT_FOR
            if path == replaced or time.time() - path.stat().st_mtime > kept_for or _has_lost_its_model(path):
                path.unlink()


def _has_lost_its_model(entry: Path) -> bool:
    """A header that cannot be read may be a later version's, so that entry goes only when it is old."""
    with entry.open("rb") as file, contextlib.suppress(ValueError, KeyError, TypeError):
        header = json.loads(file.readline(1 << 20))
        return not all(map(os.path.exists, header["files"])) or header["stamp"][1:] != _file_stamps(header["files"])
    return False


def _make_room(size: int, replaced: Path) -> None:
    """Stale entries go first, then the least recently used."""
    if size > MAX_BYTES:
        raise OSError(f"it holds at most {MAX_BYTES >> 30} GB")
    folder().mkdir(parents=True, exist_ok=True)
    remove_stale_entries(replaced)
    entries = []
    for path in filter(Path.is_file, folder().iterdir()):
        with contextlib.suppress(FileNotFoundError):
            entries.append((path.stat().st_mtime, path.stat().st_size, path))
    entries.sort()
    while size + sum(entry_size for _, entry_size, _ in entries) > MAX_BYTES:
        entries.pop(0)[2].unlink(missing_ok=True)
    if shutil.disk_usage(folder()).free < size + _SPARE_BYTES:
        raise OSError("the disk is nearly full")
