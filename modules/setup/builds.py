"""Which builds of llama.cpp and torch suit a machine. Nothing here installs anything."""

import os
from typing import NamedTuple

from modules.setup.graphics import Graphics
from modules.setup.machine import Machine

INDEX_VARIABLE = "TILLER_LLAMA_INDEX"
_UPSTREAM_INDEX = "https://abetlen.github.io/llama-cpp-python/whl"


class Build(NamedTuple):
    """A build of llama.cpp."""

    name: str  # This is its folder in the index, such as cu130, or a name such as source-cuda.
    backend: str  # This is CUDA, Metal, Vulkan or CPU.
    reason: str  # This sentence says why the build suits the machine.
    cuda: int = 0  # A prebuilt wheel needs CUDA libraries of this major version, and does not include them.

    @property
    def is_from_source(self) -> bool:
        return self.name.startswith("source-")


class _CudaBuild(NamedTuple):
    name: str
    cuda: int
    oldest_driver: int
    oldest_card: float  # This and the next field are compute capabilities.
    newest_card: float = 99

    def suits_card(self, card: Graphics) -> bool:
        return self.oldest_card <= card.capability <= self.newest_card

    def runs_on(self, card: Graphics) -> bool:
        return self.suits_card(card) and self.oldest_driver <= int(card.driver)


# These are the CUDA builds of llama-cpp-python 0.3.38.
_LLAMA_CUDA = (_CudaBuild("cu130", 13, 580, 7.5), _CudaBuild("cu124", 12, 528, 6.0))
_TORCH_CUDA = (_CudaBuild("cu130", 13, 580, 7.5), _CudaBuild("cu126", 12, 528, 5.0, 9.9))  # These are torch 2.13's.


def llama_index() -> str:
    """Returns the base URL of the prebuilt wheels, or "" if the user has turned them off."""
    address = os.environ.get(INDEX_VARIABLE) or _UPSTREAM_INDEX
    return "" if address.lower() == "none" else address.rstrip("/")


def llama_builds(machine: Machine) -> list[Build]:
    """Returns the builds to try, best first: prebuilt for the GPU, compiled for the GPU, then the same for the CPU."""
    builds = [*_gpu_wheels(machine), *_gpu_source_builds(machine)]
    builds.append(Build("cpu", "CPU", "It needs no GPU and no compiler."))
    if can_compile(machine):
        builds.append(Build("source-cpu", "CPU", "A C++ compiler is installed."))
    return [build for build in builds if build.is_from_source or llama_index()]


def can_compile(machine: Machine) -> bool:
    """Compiling also needs long paths, because llama.cpp's source package exceeds Windows' old limit."""
    return machine.has_cpp_compiler and machine.has_long_paths


def _gpu_wheels(machine: Machine) -> list[Build]:
    if machine.system == "macOS":
        return [Build("metal", "Metal", "Apple silicon runs Metal.")] if machine.cards else []
    if machine.processor != "x86_64":
        return []
    builds = []
    if card := machine.cuda_card:
        builds += [
            Build(each.name, "CUDA", f"The {card.name} and its driver {card.driver} run CUDA {each.cuda}.", each.cuda)
            for each in _LLAMA_CUDA
            if each.runs_on(card)
        ]
    if card := _vulkan_card(machine):
        builds.append(Build("vulkan", "Vulkan", f"The {card.name} may run Vulkan, whose loader is installed."))
    return builds


def _vulkan_card(machine: Machine) -> Graphics | None:
    """Returns a GPU that may run Vulkan. An NVIDIA card without a working driver cannot."""
    cards = [card for card in machine.cards if card.vendor != "NVIDIA" or card.capability]
    return cards[0] if cards and machine.has_vulkan_loader else None


def _gpu_source_builds(machine: Machine) -> list[Build]:
    if not (machine.cards and can_compile(machine)):
        return []
    if machine.system == "macOS":
        return [Build("source-metal", "Metal", "Xcode's command-line tools are installed.")]
    if (card := machine.cuda_card) and _toolkit_suits(machine.cuda_toolkit, card):
        return [Build("source-cuda", "CUDA", f"The installed CUDA toolkit can compile for the {card.name}.")]
    if _vulkan_card(machine) and machine.has_shader_compiler:
        return [Build("source-vulkan", "Vulkan", "A C++ compiler and Vulkan's shader compiler are installed.")]
    return []


def _toolkit_suits(toolkit: tuple[int, ...], card: Graphics) -> bool:
    oldest = (12, 8) if card.capability >= 10 else (12, 0)
    return toolkit >= oldest and any(toolkit[0] <= each.cuda for each in _TORCH_CUDA if each.runs_on(card))


def torch_build(machine: Machine) -> str:
    """Returns the name of torch's build for the NVIDIA card, such as cu130, or "" if there is none."""
    card = machine.cuda_card
    return next((each.name for each in _TORCH_CUDA if card and each.runs_on(card)), "")


def needs_triton_windows(machine: Machine) -> bool:
    """torch brings Triton only on Linux. Tiller's kernels are written for compute capability 7.5 and newer."""
    card = machine.cuda_card
    return machine.system == "Windows" and bool(torch_build(machine) and card and card.capability >= 7.5)


def advice(machine: Machine) -> list[str]:
    """Returns a line for each GPU that no package can put to use, saying what the user can do about it."""
    lines = []
    if machine.nvidia_driver_error:
        said = machine.nvidia_driver_error
        lines.append(f"The NVIDIA card will stay idle: its driver says {said!r}. Update it and reboot.")
    elif any(card.vendor == "NVIDIA" and not card.capability for card in machine.cards):
        lines.append("The NVIDIA card will stay idle: install NVIDIA's driver, and start again.")
    if (card := machine.cuda_card) and not torch_build(machine):
        drivers = [each.oldest_driver for each in _TORCH_CUDA if each.suits_card(card)]
        fix = f"update its driver from {card.driver} to {min(drivers)} or newer" if drivers else "torch cannot use it"
        lines.append(f"The {card.name} will stay idle for safetensors models: {fix}.")
    others = [card for card in machine.cards if card.vendor in ("AMD", "Intel")]
    if others and not machine.cuda_card and not machine.has_vulkan_loader:
        fix = "its vendor's driver" if machine.system == "Windows" else "Vulkan (on Debian, mesa-vulkan-drivers)"
        lines.append(f"The {others[0].name} will stay idle: install {fix}, and start again.")
    return lines
