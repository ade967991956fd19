"""Where the time of `python start.py` goes in a new clone, with nothing cached."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks.harness import ROOT, free_port, is_ready


def _time_parts(commit: str, folder: Path) -> None:
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "tiller"], check=True)
    subprocess.run(["git", "-C", folder / "tiller", "checkout", "--quiet", commit], check=True)
    port = free_port()
    homes = {name: str(folder / name) for name in ("XDG_CACHE_HOME", "XDG_DATA_HOME", "HF_HOME")}
    command = [sys.executable, str(folder / "tiller/start.py"), "--no-browser", "--listen-port", str(port)]
    with (folder / "log").open("wb") as log:
        start = psutil.Popen(command, env=os.environ | homes, stdout=log, stderr=log)
    ends: dict[str, Callable[[], bool]] = {
        "installing": lambda: any((folder / "tiller/.venv").glob("installed-app*")),
        "starting, and downloading the model": lambda: any((folder / "HF_HOME").glob("**/snapshots/*/*.safetensors")),
        "its draft model, packing and compiling": lambda: is_ready(port),
    }
    try:
        for part, has_ended in ends.items():
            began = time.perf_counter()
            while not has_ended():
                if start.poll() is not None:
                    sys.exit((folder / "log").read_text()[-2000:])
                time.sleep(0.2)
            print(f"{commit}, {part}: {time.perf_counter() - began:.0f} s", flush=True)
    finally:
        start.terminate()
        start.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commits", nargs="*", default=["HEAD"])
    for commit in parser.parse_args().commits:
        with tempfile.TemporaryDirectory() as folder:
            _time_parts(commit, Path(folder))


if __name__ == "__main__":
    main()
