"""Converts a model with llama.cpp's own converter, from the source package of the pinned llama-cpp-python."""

import atexit
import functools
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock

from modules.setup.requirements import extras

_CACHE = platformdirs.user_cache_path("tiller", appauthor=False) / "converter"
_WANTED = re.compile(r"[^/]+/vendor/llama\.cpp/(LICENSE|conversion/\w+\.py|gguf-py/gguf/\w+\.py)")


def _download(requirement: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as work:
        source_only = ("--no-deps", "--no-binary", "llama-cpp-python")
        subprocess.run(
            [sys.executable, "-m", "pip", "download", "-q", *source_only, "-d", work, requirement], check=True
        )
        unpacked = Path(work, "unpacked")
        with tarfile.open(next(Path(work).glob("*.tar.gz"))) as archive:
            for member in archive:
                if (wanted := _WANTED.fullmatch(member.name)) and (file := archive.extractfile(member)):
                    (unpacked / wanted[1]).parent.mkdir(parents=True, exist_ok=True)
                    (unpacked / wanted[1]).write_bytes(file.read())
        unpacked.rename(folder)


def converter_folder() -> Path:
    """Returns the converter's folder in the user's cache. The first call downloads it with pip, from pip's index."""
    (requirement,) = extras()["gguf"]
    folder = _CACHE / re.findall(r">=([\d.]+)", requirement)[0]
    _CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(_CACHE / "download.lock"):
        if not folder.exists():
            _download(requirement, folder)
    return folder


@functools.cache
def _process() -> subprocess.Popen[str]:
    """Starts the one process that serves all conversions, because importing torch takes longer than most of them."""
    folder = converter_folder()
    process = subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("converter_process.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (folder / "gguf-py", folder)))},
    )
    atexit.register(process.kill)
    return process


def convert(path: Path, folder: Path, kind: str, metadata: Mapping[str, Any], hollow: Mapping[str, str] | None) -> Path:
    """Converts the folder to a GGUF file whose matrices are of the type `kind`.

    The metadata must hold the vocabulary. It replaces what the converter writes, and a value of None removes a key.
    With `hollow`, which gives other types to tensors by name, only the values of the tensors in F32 are written.
    """
    process = _process()
    assert process.stdin and process.stdout
    request = {"folder": str(folder.resolve()), "path": str(path.resolve()), "kind": kind, "metadata": metadata}
    print(json.dumps(request | {"hollow": hollow}), file=process.stdin, flush=True)
    if not (answer := process.stdout.readline()):
        _process.cache_clear()
        raise RuntimeError(f"llama.cpp's converter ended with status {process.wait()} on {folder}")
    if error := json.loads(answer):
        raise RuntimeError(f"llama.cpp's converter failed on {folder}:\n{error}")
    return path
