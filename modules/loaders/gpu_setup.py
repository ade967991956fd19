"""Which builds of torch and llama.cpp suit this machine's GPU. `start.py` imports this, so it uses no packages."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from modules.loaders.cards import Card, DriverError, find_cards

_NVIDIA = "0x10de"


class _Build(NamedTuple):
    name: str
    cuda: int
    driver: int  # the oldest that runs it
    oldest_card: float
    newest_card: float


_TORCH_BUILDS = (_Build("cu130", 13, 580, 7.5, 99), _Build("cu126", 12, 528, 5.0, 9.9))  # of torch 2.13


class GpuSetup(NamedTuple):
    torch_build: str = ""  # empty for the usual one
    llama_backend: str = ""  # CUDA or METAL; empty if llama.cpp would not reach the GPU
    cuda_compiler: str = ""
    advice: str = ""  # why the GPU will stay idle, and what to do


def is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def plan_setup() -> GpuSetup:
    if is_apple_silicon():
        if subprocess.run(["xcode-select", "-p"], capture_output=True).returncode == 0:
            return GpuSetup(llama_backend="METAL")
        return GpuSetup(advice="GGUF files need a compiler on a Mac: run `xcode-select --install`, and start again.")
    try:
        cards = find_cards()
    except DriverError as error:
        return GpuSetup(advice=f"The NVIDIA card will stay idle: its driver says {str(error)!r}. Update it and reboot.")
    if cards:
        return _for_card(max(cards, key=lambda card: card.total_bytes))
    if not shutil.which("nvidia-smi") and _has_nvidia_display():
        return GpuSetup(advice="The NVIDIA card will stay idle: install NVIDIA's driver, and start again.")
    return GpuSetup()


def _for_card(card: Card) -> GpuSetup:
    fitting = [build for build in _TORCH_BUILDS if build.oldest_card <= card.capability <= build.newest_card]
    usable = [build for build in fitting if build.driver <= card.driver]
    if not fitting:
        return GpuSetup(advice=f"The {card.name} will stay idle: torch needs a GTX 750 or newer. Use --device cpu.")
    if not usable:
        advice = f"update its driver from {card.driver} to {fitting[-1].driver} or newer, and start again."
        return GpuSetup(advice=f"The {card.name} will stay idle: {advice}")
    compiler, release = _cuda_compiler()
    oldest = (12, 8) if card.capability >= 10 else (12, 0)
    if oldest <= release and release[0] <= usable[0].cuda:
        return GpuSetup(usable[0].name, "CUDA", compiler)
    advice = f"llama.cpp is built with nvcc, so install the CUDA Toolkit {usable[0].cuda}, and start again."
    return GpuSetup(usable[0].name, advice=f"The {card.name} will stay idle for GGUF files: {advice}")


def _cuda_compiler() -> tuple[str, tuple[int, ...]]:
    """The toolkit's installer does not put it on the path."""
    homes = [*filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH"))), "/usr/local/cuda", "/opt/cuda"]
    folders = [os.environ.get("PATH", ""), *(os.path.join(home, "bin") for home in homes)]
    if compiler := shutil.which("nvcc", path=os.pathsep.join(folders)):
        answer = subprocess.run([compiler, "--version"], capture_output=True, text=True, errors="replace")
        if found := re.search(r"release (\d+)\.(\d+)", answer.stdout):
            return compiler, (int(found[1]), int(found[2]))
    return "", ()


def _has_nvidia_display() -> bool:
    return any(
        (device / "vendor").read_text().strip() == _NVIDIA and (device / "class").read_text().startswith("0x03")
        for device in Path("/sys/bus/pci/devices").glob("*")
    )
