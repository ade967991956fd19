"""What Tiller requires. A clone has pyproject.toml and requirements.txt, and an installed Tiller has its metadata."""

import importlib.metadata
import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PINS = ROOT / "requirements.txt"


def is_clone() -> bool:
    return PINS.exists()


def extras() -> dict[str, list[str]]:
    """Returns the requirements of each extra, by its name."""
    if is_clone():
        return tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    found: dict[str, list[str]] = {}
    for line in importlib.metadata.requires("tiller") or ():
        if parts := re.fullmatch(r"""(.*?)(?:;| and) extra == ["'](\w+)["']""", line):
            found.setdefault(parts[2], []).append(parts[1])
    return found


def torch_pin() -> str:
    """Returns the torch requirement. An installed Tiller keeps the version that pip chose for it."""
    if is_clone():
        return next(line for line in PINS.read_text(encoding="utf-8").splitlines() if line.startswith("torch=="))
    return f"torch=={importlib.metadata.version('torch').partition('+')[0]}"


def is_in_range(version: str, requirement: str) -> bool:
    """Checks a version against a requirement with one lower and one upper bound, such as `name>=1.2,<1.3`."""
    bounds = dict(re.findall(r"(>=|<)([\d.]+)", requirement))
    lowest, given, limit = ([int(n) for n in re.findall(r"\d+", each)] for each in (bounds[">="], version, bounds["<"]))
    return lowest <= given < limit
