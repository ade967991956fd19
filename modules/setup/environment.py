"""The Python environment that is being set up: its programs, its packages, and notes of what has been done to it."""

import hashlib
import importlib.metadata
import os
import site
import subprocess
import sys
from pathlib import Path

from modules.errors import TillerError
from modules.setup.requirements import ROOT

_STANDARD_ERROR = 2  # Standard output is reserved for what `generate` writes.


class SetupError(TillerError):
    """Something that Tiller needs could not be installed."""


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def digest(*inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


def own_folder() -> Path:
    """Returns the environment's folder. When the system's Python is read-only, pip uses the user's folder instead."""
    is_own = sys.prefix != sys.base_prefix or os.access(sys.prefix, os.W_OK)
    return Path(sys.prefix if is_own else site.getuserbase())


class Environment:
    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or own_folder()

    def run(
        self,
        *arguments: str | Path,
        variables: dict[str, str] | None = None,
        keep_errors: bool = False,
        timeout: float | None = None,
    ) -> subprocess.CompletedProcess[str]:
        """Runs `python -m ARGUMENTS`. With `keep_errors`, its standard error is returned and not shown."""
        return subprocess.run(
            [sys.executable, "-m", *arguments],
            cwd=ROOT,
            env=os.environ | (variables or {}) | ({"PYTHONIOENCODING": "utf-8"} if keep_errors else {}),
            stdout=_STANDARD_ERROR,
            stderr=subprocess.PIPE if keep_errors else None,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
        )

    def succeeds(self, *arguments: str | Path, variables: dict[str, str] | None = None) -> bool:
        return self.run(*arguments, variables=variables).returncode == 0

    def has_pip_setting(self, name: str) -> bool:
        """Returns whether pip's configuration has this setting, which uv would ignore."""
        listed = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True).stdout
        return f".{name}=".encode() in listed

    def version_of(self, package: str) -> str:
        """Returns the package's version, or "" if it is not installed."""
        importlib.invalidate_caches()
        try:
            return importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            return ""

    def stamp(self, name: str, *inputs: object) -> Path:
        """Returns the path of the stamp file for a step with these inputs, and deletes its stamps for other inputs."""
        stamp = self.folder / f"{name}-{digest(*inputs)}"
        for other in set(self.folder.glob(f"{name}-*")) - {stamp}:
            other.unlink()
        return stamp
