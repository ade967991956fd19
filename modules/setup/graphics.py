"""The graphics adapters of any vendor, as Linux and Windows list them. No vendor's tools are needed."""

import ctypes
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

# The keys are PCI vendor ids. Other vendors' adapters are virtual or for servers.
_VENDORS = {"10de": "NVIDIA", "1002": "AMD", "8086": "Intel"}
_DISPLAY_CLASS = "{4d36e968-e325-11ce-bfc1-08002be10318}"  # This is Windows' GUID for display adapters.


class Graphics(NamedTuple):
    vendor: str  # This is NVIDIA, AMD, Intel or Apple.
    name: str
    memory_bytes: int = 0  # This is 0 if it is unknown or shared with the CPU.
    driver: str = ""  # This is the driver's version, or on Linux the kernel module's name.
    is_built_in: bool = False  # This is true for integrated graphics.
    capability: float = 0  # The CUDA compute capability is 0 unless NVIDIA's driver reported the card.


def linux_graphics(devices: Path = Path("/sys/bus/pci/devices")) -> list[Graphics]:
    found = []
    for device in sorted(devices.glob("*")):
        vendor_id, device_id = (_read(device / name).removeprefix("0x") for name in ("vendor", "device"))
        if vendor_id not in _VENDORS or not _read(device / "class").startswith("0x03"):
            continue
        vendor, memory = _VENDORS[vendor_id], int(_read(device / "mem_info_vram_total") or 0)
        # Intel's integrated GPUs have a fixed PCI address. Of AMD's GPUs, only integrated ones report a north bridge
        # voltage.
        is_built_in = {
            "Intel": device.name.endswith(":00:02.0"),
            "AMD": any(device.glob("hwmon/*/in1_input")) or 0 < memory < 1 << 30,
        }.get(vendor, False)
        name = _read(device / "product_name") or f"{vendor} GPU {vendor_id}:{device_id}"
        driver = (device / "driver").resolve().name if (device / "driver").exists() else ""
        found.append(Graphics(vendor, name, memory, driver, is_built_in))
    return found


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""


def windows_graphics(entries: list[Mapping[str, Any]], present_ids: str) -> list[Graphics]:
    """Returns the adapters in the registry that are also in `present_ids`, because it still lists removed cards."""
    found = []
    for entry in entries:
        ids = re.search(r"ven_(\w{4})&dev_\w{4}", str(entry.get("MatchingDeviceId")).lower())
        if not ids or ids[1] not in _VENDORS or (present_ids and ids[0] not in present_ids.lower()):
            continue
        vendor, name = _VENDORS[ids[1]], str(entry.get("DriverDesc", "")).strip()
        memory = entry.get("HardwareInformation.qwMemorySize", 0)
        memory = int.from_bytes(memory, "little") if isinstance(memory, bytes) else int(memory)
        found.append(Graphics(vendor, name, memory, str(entry.get("DriverVersion", "")), _is_built_in(vendor, name)))
    return found


def _is_built_in(vendor: str, name: str) -> bool:
    """Guesses from the name whether a GPU is integrated, because Windows does not say."""
    if vendor == "Intel":  # The cards are Arc A770, Arc Pro B60 and the like. Arc B370 and B390 are in processors.
        return not re.search(r"Arc.* (A\d{2,3}|B(?!3\d\d)\d{2,3})", name)
    return vendor == "AMD" and bool(re.search(r"Graphics$|Radeon(\(TM\))? (\d{3}M|\d{4}S)", name))


def _registry_entries() -> list[Mapping[str, Any]]:
    entries: list[Mapping[str, Any]] = []
    if sys.platform == "win32":
        import winreg

        adapters = rf"SYSTEM\CurrentControlSet\Control\Class\{_DISPLAY_CLASS}"
        for number in range(64):  # Removed adapters leave gaps among the numbers.
            with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, rf"{adapters}\{number:04}") as key:
                entries.append(dict(winreg.EnumValue(key, at)[:2] for at in range(winreg.QueryInfoKey(key)[1])))
    return entries


def _present_ids() -> str:
    """Returns the device ids of the display adapters that are plugged in, or "" if Windows does not answer."""
    of_class_and_present, ids = 0x300, ctypes.create_unicode_buffer(1 << 14)
    with suppress(OSError, AttributeError):
        if ctypes.CDLL("cfgmgr32").CM_Get_Device_ID_ListW(_DISPLAY_CLASS, ids, len(ids), of_class_and_present) == 0:
            return "".join(ids[:]).replace("\0", " ").strip()
    return ""


def find_graphics() -> list[Graphics]:
    return windows_graphics(_registry_entries(), _present_ids()) if sys.platform == "win32" else linux_graphics()
