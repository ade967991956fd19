"""The record of which build of llama.cpp is installed, and why each better one failed.

It lets later starts skip the network. It is stored in the Python environment, so it is deleted along with that.
"""

import json
import os
from pathlib import Path
from typing import NamedTuple

from modules.setup.environment import own_folder

_NAME = "tiller-setup.json"
_VERSION = 1
EXISTING = "existing"  # This names a llama.cpp that Tiller found installed and kept.


class Failure(NamedTuple):
    build: str
    reason: str


class Record(NamedTuple):
    build: str  # This is a `Build`'s name or EXISTING, or empty if no build works.
    backend: str  # This is CUDA, Metal, Vulkan or CPU, or GPU for an existing build, or empty if none works.
    failures: tuple[Failure, ...]
    requirement: str  # This is the range of llama-cpp-python versions that was asked for.
    machine_digest: str  # This is a hash of the machine and the builds that suited it.


def read_record(folder: Path | None = None) -> Record | None:
    """Returns the record, or None if it is missing, damaged or of another version. The build is then chosen again."""
    try:
        fields = json.loads(((folder or own_folder()) / _NAME).read_text(encoding="utf-8"))
        if fields.pop("version") != _VERSION:
            return None
        return Record(**{**fields, "failures": tuple(Failure(**failure) for failure in fields["failures"])})
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        return None


def write_record(folder: Path, record: Record) -> None:
    fields = {"version": _VERSION, **record._asdict(), "failures": [each._asdict() for each in record.failures]}
    draft = folder / f"{_NAME}.new"
    draft.write_text(json.dumps(fields, indent=2), encoding="utf-8")
    os.replace(draft, folder / _NAME)
