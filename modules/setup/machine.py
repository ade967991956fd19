"""Everything that the choice of builds depends on, as one value. It holds no path and no user name."""

import ctypes
import platform
import sys
from contextlib import suppress
from typing import NamedTuple

from modules.hardware.gpus import DriverError, find_cards, is_apple_silicon
from modules.setup import compilers
from modules.setup.graphics import Graphics, find_graphics


class Machine(NamedTuple):
    system: str  # This is Linux, Windows or macOS.
    processor: str  # This is x86_64, arm64, or the system's name for another architecture.
    graphics: tuple[Graphics, ...] = ()
    nvidia_driver_error: str = ""  # This is the message of an NVIDIA driver that is installed but does not work.
    has_vulkan_loader: bool = False
    has_cpp_compiler: bool = False
    has_shader_compiler: bool = False
    cuda_toolkit: tuple[int, ...] = ()  # This is the toolkit's version, if nvcc is installed.
    has_long_paths: bool = True  # Windows limits a path to 260 characters unless long paths are turned on.
    has_cpp_runtime: bool = True  # Windows lacks MSVCP140.dll until some program installs it.

    @property
    def cards(self) -> list[Graphics]:
        """The GPUs worth using, largest first. An x86 processor's integrated GPU is no faster than its cores."""
        usable = [each for each in self.graphics if each.vendor == "Apple" or not each.is_built_in]
        return sorted(usable, key=lambda card: -card.memory_bytes)

    @property
    def cuda_card(self) -> Graphics | None:
        return next((card for card in self.cards if card.capability), None)

    def without_graphics(self) -> "Machine":
        return self._replace(graphics=(), nvidia_driver_error="")


def find_machine() -> Machine:
    is_windows = sys.platform == "win32"
    graphics, driver_error = _all_graphics()
    # On Windows, start.py accepts only a Python for x86, which an ARM processor emulates.
    processor = "x86_64" if is_windows else platform.machine().replace("aarch64", "arm64")
    return Machine(
        system={"win32": "Windows", "darwin": "macOS"}.get(sys.platform) or platform.system(),
        processor=processor,
        graphics=tuple(graphics),
        nvidia_driver_error=driver_error,
        has_vulkan_loader=_loads("vulkan-1.dll" if is_windows else "libvulkan.so.1"),
        has_cpp_compiler=compilers.has_cpp_compiler(),
        has_shader_compiler=compilers.has_shader_compiler(),
        cuda_toolkit=compilers.cuda_toolkit_version(),
        has_long_paths=_has_long_paths(),
        has_cpp_runtime=not is_windows or _loads("msvcp140.dll"),
    )


def _all_graphics() -> tuple[list[Graphics], str]:
    """Returns the GPUs and any NVIDIA driver error.

    For NVIDIA cards the driver is preferred, because it knows more than the system and also sees them under WSL.
    """
    if is_apple_silicon():
        return [Graphics("Apple", "Apple silicon GPU", is_built_in=True)], ""
    listed = find_graphics()
    try:
        reported = [
            Graphics("NVIDIA", card.name, card.total_bytes, str(card.driver), capability=card.capability)
            for card in find_cards()
        ]
    except DriverError as error:
        # A driver left over from a removed NVIDIA card is not an error if another GPU has replaced that card.
        is_left_over = listed and all(each.vendor != "NVIDIA" for each in listed)
        return listed, "" if is_left_over else str(error)
    return [*reported, *(each for each in listed if not (reported and each.vendor == "NVIDIA"))], ""


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def _has_long_paths() -> bool:
    if sys.platform == "win32":
        import winreg

        settings = r"SYSTEM\CurrentControlSet\Control\FileSystem"
        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, settings) as key:
            return bool(winreg.QueryValueEx(key, "LongPathsEnabled")[0])
    return sys.platform != "win32"
