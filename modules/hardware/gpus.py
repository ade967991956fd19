"""Detects NVIDIA cards and Apple's GPU. `modules.setup` imports this before any package is installed."""

import csv
import os
import platform
import subprocess
import sys
from typing import NamedTuple

_FIELDS = "index,uuid,name,driver_version,compute_cap,memory.total,memory.free"


class Card(NamedTuple):
    name: str
    driver: int  # This is the driver's major version.
    capability: float
    total_bytes: int  # Both sizes are 0 if the card shares the machine's memory.
    free_bytes: int


class DriverError(Exception):
    """A driver is installed but does not answer."""


def is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def find_cards() -> list[Card]:
    """Returns the NVIDIA cards that `CUDA_VISIBLE_DEVICES` allows, in its order."""
    command = ["nvidia-smi", f"--query-gpu={_FIELDS}", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30)
    except FileNotFoundError:
        return []
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DriverError(str(error)) from None
    try:
        answer.check_returncode()
        rows = list(csv.reader(answer.stdout.strip().splitlines(), skipinitialspace=True))
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            names = [name.strip() for name in visible.split(",")]
            rows = [row for name in names for row in rows if name == row[0] or (name[4:] and row[1].startswith(name))]
        return [
            Card(name, int(driver.partition(".")[0]), float(capability), _bytes(total), _bytes(free))
            for _, _, name, driver, capability, total, free in rows
        ]
    except (subprocess.CalledProcessError, ValueError, IndexError):
        raise DriverError((answer.stdout + answer.stderr).strip().partition("\n")[0]) from None


def _bytes(mebibytes: str) -> int:
    return int(mebibytes) << 20 if mebibytes.isdigit() else 0
