"""Sets Tiller up in .venv, then runs it: `python start.py [flags]`, `python start.py install`, `python start.py test`.

This file runs on whatever Python a person has, from 3.8 on. All it does itself is to make a .venv with a Python that
the pinned packages support. That Python then runs `modules.setup`, and the server.
"""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

__all__: list[str] = []

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

# The packages in requirements.txt have wheels for these versions. The first is the one that uv fetches.
VERSIONS = ("3.13", "3.12", "3.11", "3.14")
# There are no wheels for PyPy, free threading, 32 bits, Windows on ARM or an Intel Python on a Mac.
_PROBE = f"""
import platform, sys, sysconfig
sys.exit(not (
    "%d.%d" % sys.version_info[:2] in {VERSIONS}
    and platform.python_implementation() == "CPython"
    and not sysconfig.get_config_var("Py_GIL_DISABLED")
    and sys.maxsize > 2**32
    and (sys.platform != "win32" or sysconfig.get_platform() == "win-amd64")
    and (sys.platform != "darwin" or platform.machine() == "arm64")
))
"""


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _succeeds(*command: str | Path, quietly: bool = False) -> bool:
    output = subprocess.DEVNULL if quietly else sys.stderr
    try:
        return subprocess.call([str(part) for part in command], stdout=output, stderr=output) == 0
    except OSError:
        return False


def _is_supported(*python: str | Path) -> bool:
    return _succeeds(*python, "-I", "-c", _PROBE, quietly=True)


def _environment_works() -> bool:
    """Whether .venv is usable. If it lacks only pip it is repaired, because it may hold gigabytes of packages."""
    if not _is_supported(PYTHON):
        return False
    return any(ENVIRONMENT.glob("*/pip*")) or _succeeds(PYTHON, "-m", "ensurepip", quietly=True)


def _remove_environment() -> None:
    if ENVIRONMENT.is_symlink() or not (ENVIRONMENT / "pyvenv.cfg").exists():
        if ENVIRONMENT.is_dir() and not any(ENVIRONMENT.iterdir()):
            return
        sys.exit(f"Error: {ENVIRONMENT} has no Python that Tiller can use, and start.py did not make it. Move it away.")
    try:
        # pyvenv.cfg is removed last, so that the next start can finish an interrupted removal.
        for path in sorted(ENVIRONMENT.iterdir(), key=lambda path: path.name == "pyvenv.cfg"):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
    except OSError as error:
        sys.exit(f"Error: .venv could not be removed ({error}). Close the programs that use it, and delete it.")


def _own_python() -> str:
    """Returns the running Python or, inside a virtual environment, the Python that made that environment."""
    return getattr(sys, "_base_executable", sys.executable)


def _installed_pythons() -> Iterator[list[str]]:
    yield [_own_python()]
    for version in VERSIONS:
        yield ["py", f"-{version}"] if os.name == "nt" else [f"python{version}"]


def _make_with_uv() -> bool:
    """Makes .venv with a Python that uv downloads. If uv is not installed, a temporary copy is used."""
    system = {"win32": "-windows-x86_64", "darwin": "-macos-aarch64"}.get(sys.platform, "")
    with tempfile.TemporaryDirectory() as folder:
        uv = shutil.which("uv")
        if not uv and _succeeds(_own_python(), "-m", "pip", "install", "-q", "--only-binary=uv", "-t", folder, "uv"):
            uv = shutil.which("uv", path=os.pathsep.join(os.path.join(folder, name) for name in ("bin", "Scripts")))
        wanted = f"cpython-{VERSIONS[0]}{system}"
        return uv is not None and _succeeds(uv, "venv", "--no-project", "--seed", "--python", wanted, ENVIRONMENT)


def _is_intel_mac() -> bool:
    """The kernel's version names the real processor, even to an Intel Python on Apple silicon."""
    return sys.platform == "darwin" and "ARM64" not in os.uname().version


def _make_environment() -> None:
    if _environment_works():
        return
    if _is_intel_mac():
        sys.exit("Error: Tiller needs a Mac with Apple silicon, because torch is no longer built for Intel Macs.")
    if os.path.lexists(ENVIRONMENT):
        _say("The Python in .venv is missing, or is not one that Tiller supports")
        _remove_environment()
    _say("Making .venv")
    has_supported_python = False
    for python in _installed_pythons():
        if _is_supported(*python):
            has_supported_python = True
            if _succeeds(*python, "-m", "venv", ENVIRONMENT):
                return
            if ENVIRONMENT.exists():
                _remove_environment()
    _say(f"No Python on this machine can make it, so uv is asked for Python {VERSIONS[0]}")
    if _make_with_uv() and _environment_works():
        return
    if has_supported_python:
        sys.exit("Error: .venv could not be made; see above. On Debian and Ubuntu, install python3-venv.")
    sys.exit(
        f"Error: Tiller needs a 64-bit Python from {min(VERSIONS)} to {max(VERSIONS)}, and none could be fetched. "
        f"Install Python {VERSIONS[0]} from https://www.python.org/downloads/ and start again."
    )


def _run(*arguments: str | Path, folder: Path | None = None) -> int:
    process = subprocess.Popen([str(part) for part in (PYTHON, *arguments)], cwd=folder)
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    if sys.platform == "win32":  # The child gets Ctrl-Break too, and stops cleanly.
        signal.signal(signal.SIGBREAK, lambda *_: None)
    while True:
        try:
            return process.wait()
        except KeyboardInterrupt:  # The child got Ctrl-C too, and is shutting down.
            pass


def _set_up(*arguments: str) -> int:
    return _run("-m", "modules.setup", *arguments, folder=ROOT)


def _main(arguments: list[str]) -> int:
    _make_environment()
    if arguments[:1] == ["install"]:
        return _set_up(*arguments)
    if arguments[:1] == ["test"]:
        return _set_up("before-tests") or _run("-m", "pytest", *arguments[1:], folder=ROOT)
    if status := _set_up("before-start", *arguments):
        return status
    # The server's exit status can name a missing extra. Each is installed at most once, and the server restarts.
    seen = {0}
    while (status := _run(ROOT / "server.py", *arguments)) not in seen:
        seen.add(status)
        if _set_up("after-exit", str(status), *arguments) != 0:
            break
    return status


if __name__ == "__main__":
    try:
        sys.exit(_main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
