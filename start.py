"""Sets Tiller up in .venv, then runs it: `python start.py [flags]`, or `python start.py test`."""

import hashlib
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

__all__: "list[str]" = []

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def _make_environment() -> None:
    if PYTHON.exists() and next(ENVIRONMENT.glob("*/pip*"), None):
        return
    print("Making .venv", flush=True)
    try:
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"Error: .venv could not be made ({error}). On Debian and Ubuntu, install python3-venv.")


def _install(group: str = "") -> bool:
    """Installs the app's packages, or one of pyproject.toml's extras. False if that was done before."""
    import tomllib

    requirements = ROOT / "requirements.txt"
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    packages = extras[group] if group else []
    fingerprint = hashlib.sha256(requirements.read_bytes() + repr(packages).encode()).hexdigest()
    stamp = ENVIRONMENT / f"installed-{group or 'app'}"
    if stamp.exists() and stamp.read_text() == fingerprint:
        return False
    print(f"Installing {f'the {group} packages' if group else 'packages'}; this can take several minutes", flush=True)
    if subprocess.call([PYTHON, "-m", "pip", "install", "-r", requirements, *packages]) != 0:
        advice = " The gguf packages need a C++ compiler." if group == "gguf" else ""
        sys.exit(f"Error: the installation failed; pip's message is above.{advice}")
    stamp.write_text(fingerprint)
    return True


def _run(*arguments: "str | Path", folder: "Path | None" = None) -> int:
    process = subprocess.Popen([PYTHON, *arguments], cwd=folder)
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    while True:
        try:
            return process.wait()
        except KeyboardInterrupt:  # the app got it too, and is tidying up
            pass


def _main(arguments: "list[str]") -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Error: Tiller needs Python 3.11 or newer.")
    from modules.loaders.extras import EXIT_CODES

    _make_environment()
    _install()
    if arguments[:1] == ["install"]:
        for group in arguments[1:]:
            _install(group)
        return 0
    if arguments[:1] == ["test"]:
        _install("test")
        return _run("-m", "pytest", *arguments[1:], folder=ROOT)
    while True:
        status = _run(ROOT / "server.py", *arguments)
        missing = [extra for extra, code in EXIT_CODES.items() if code == status]
        if not (missing and _install(missing[0])):
            return status


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
