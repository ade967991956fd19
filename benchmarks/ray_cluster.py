"""What running the worker on a local Ray cluster costs, against the local worker."""

import argparse
import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import psutil

from benchmarks.comparing import compare
from benchmarks.harness import ROOT, tiller, tokens_a_second
from benchmarks.workloads import SAMPLERS, SMALL, completions


@contextlib.contextmanager
def local_cluster(cpus: int) -> Iterator[str]:
    """Yields its address. Processes started meanwhile inherit its token."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    command = [
        str(Path(sys.executable).with_name("ray")),
        "start",
        "--head",
        "--block",
        f"--port={port}",
        f"--num-cpus={cpus}",
    ]
    command += [
        "--node-ip-address=127.0.0.1",
        "--include-dashboard=false",
        "--disable-usage-stats",
        "--object-store-memory=200000000",
    ]
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, environment),
    ):
        head = subprocess.Popen([*command, f"--temp-dir={folder}"], stdout=subprocess.PIPE, text=True)
        try:
            if not any("Ray runtime started" in line for line in head.stdout or ()):
                sys.exit("Ray did not start")
            yield f"127.0.0.1:{port}"
        finally:
            for process in psutil.Process(head.pid).children(recursive=True):  # asking takes half a minute
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            head.kill()
            head.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()

    def side(port: int, streams: int) -> Callable[[int], float]:
        tokens_a_second(port, completions(streams, 4, 0, SAMPLERS))
        return lambda seed: tokens_a_second(port, completions(streams, 64, seed, SAMPLERS))

    with local_cluster(2) as address:
        replicas = ("--ray-address", address, "--replicas", 2, "--threads", 1)
        with (
            tiller("--model", flags.model, "--threads", 1) as local,
            tiller("--model", flags.model, *replicas) as remote,
        ):
            for streams in (1, 8):
                sides = {
                    "local worker, 1 thread": side(local, streams),
                    "2 replicas, 1 thread each": side(remote, streams),
                }
                compare(f"{streams} at once", sides, flags.rounds)


if __name__ == "__main__":
    main()
