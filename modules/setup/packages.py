"""Installs Tiller's ordinary packages and extras, and torch's build for the machine."""

import sys

from modules.setup import requirements
from modules.setup.builds import needs_triton_windows, torch_build
from modules.setup.environment import Environment, SetupError, say
from modules.setup.machine import Machine

_TRITON_WINDOWS = "triton-windows>=3.7,<3.8"  # torch 2.13 goes with Triton 3.7. This package has its own C compiler.


def install_packages(environment: Environment, extra: str = "") -> None:
    """Installs the pinned packages of a clone, and with them one of the extras."""
    packages = requirements.extras()[extra] if extra else []
    if not requirements.is_clone():
        if packages and not environment.succeeds("pip", "install", *packages):
            raise SetupError("the installation failed; pip's message is above.")
        return
    stamp = environment.stamp(f"installed-{extra or 'app'}", requirements.PINS.read_bytes(), packages)
    if stamp.exists():
        return
    say(f"Installing {f'the {extra} packages' if extra else 'packages'}; this can take some minutes")
    wanted = ("install", "-r", requirements.PINS.name, *packages)
    bytecode = "--compile" if sys.dont_write_bytecode else "--no-compile"  # Python normally caches bytecode on import.
    # uv is several times as fast, but pip installs torch if its `find-links` may have a closer copy.
    near_torch = [requirements.torch_pin()] if environment.has_pip_setting("find-links") else []
    is_done = (
        not environment.has_pip_setting("index-url")
        and environment.succeeds("pip", "install", "--quiet", bytecode, "uv", *near_torch)
        and environment.succeeds("uv", "pip", *wanted, bytecode, "--python", sys.executable)
    )
    if not is_done and not environment.succeeds("pip", *wanted):
        raise SetupError("the installation failed; pip's message is above.")
    stamp.touch()


def install_torch(environment: Environment, machine: Machine, tries_again: bool) -> None:
    """Installs the torch build that suits the machine.

    pip's default is CPU-only on Windows. On Linux it needs the newest drivers, and brings 3 GB of CUDA.
    """
    build = torch_build(machine) or ("cpu" if _wants_small_torch(environment, machine) else "")
    if not build:
        return
    wanted = f"{requirements.torch_pin()}+{build}"
    # PyPI's torch for Linux is the build for CUDA 13.0, and its version does not say so.
    equals = (wanted, wanted.removesuffix("+cu130") if machine.system == "Linux" else wanted)
    if f"torch=={environment.version_of('torch')}" in equals:
        return
    tried = environment.stamp("tried-torch", wanted)
    if tries_again or not tried.exists():
        say(f"Installing torch for this machine ({build}); this can take several minutes")
        with_uv = ("uv", "pip", "install", "--python", sys.executable, "--torch-backend", build, wanted)
        if environment.succeeds("pip", "install", "--quiet", "uv") and environment.succeeds(*with_uv):
            return
        tried.touch()
    if build != "cpu":
        say(f"The card may stay idle for safetensors models: its torch was not installed. {how_to_retry()}")


def _wants_small_torch(environment: Environment, machine: Machine) -> bool:
    has_nvidia = machine.nvidia_driver_error or any(each.vendor == "NVIDIA" for each in machine.graphics)
    if machine.system != "Linux" or has_nvidia or environment.version_of("torch"):
        return False
    return not any(map(environment.has_pip_setting, ("index-url", "find-links")))


def install_triton(environment: Environment, machine: Machine, tries_again: bool) -> None:
    if not needs_triton_windows(machine):
        return
    if requirements.is_in_range(environment.version_of("triton-windows"), _TRITON_WINDOWS):
        return
    tried = environment.stamp("tried-triton", _TRITON_WINDOWS)
    if tries_again or not tried.exists():
        if environment.succeeds("pip", "install", _TRITON_WINDOWS):
            return
        tried.touch()
    say(f"Safetensors models will be slower on the card: triton-windows was not installed. {how_to_retry()}")


def how_to_retry(extra: str = "") -> str:
    command = f"{'python start.py' if requirements.is_clone() else 'tiller'} install {extra}"
    return f"`{command.strip()}` tries again."
