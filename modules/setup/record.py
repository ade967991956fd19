"""The record of which build of llama.cpp is installed, and why each better one failed.

It lies in the Python environment, so it goes when that does. It is what spares later starts the network.
"""

import json
import os
from pathlib import Path
from typing import NamedTuple

from modules.setup.environment import own_folder

_NAME = "tiller-setup.json"
_VERSION = 1
EXISTING = "existing"  # The name for a llama.cpp that Tiller found installed, and kept.


class Failure(NamedTuple):
    build: str
    reason: str


class Record(NamedTuple):
    build: str  # the name of a `Build`, or EXISTING; empty if none works
    backend: str  # CUDA, Metal, Vulkan or CPU; GPU for an existing build that uses one; empty if none works
    failures: tuple[Failure, ...]
    requirement: str  # the versions of llama-cpp-python that were asked for
    machine_digest: str  # of the machine and the builds that suited it


def read_record(folder: Path | None = None) -> Record | None:
    """None if there is none, or if it is damaged or of another version. The choice is then simply made again."""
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
