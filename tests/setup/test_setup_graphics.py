"""Telling a graphics card from graphics in the processor, with stand-ins for sysfs and for Windows' registry."""

import sys

import pytest

from modules.setup.graphics import Graphics, linux_graphics, windows_graphics


@pytest.mark.skipif(sys.platform == "win32", reason="the devices' names have colons")
def test_linux_lists_cards_and_built_in_graphics(tmp_path):
    devices = {
        "0000:00:02.0": ("8086", "030000", {}),
        "0000:03:00.0": ("8086", "030000", {}),
        "0000:04:00.0": ("1002", "030000", {"mem_info_vram_total": 16 << 30, "hwmon/hwmon1/in0_input": 800}),
        "0000:04:00.1": ("1002", "040300", {}),  # the card's sound
        "0000:05:00.0": ("1002", "038000", {"mem_info_vram_total": 4 << 30, "hwmon/hwmon2/in1_input": 800}),
        "0000:06:00.0": ("1002", "030000", {"mem_info_vram_total": 512 << 20}),
        "0000:07:00.0": ("10de", "030200", {}),
        "0000:08:00.0": ("1a03", "030000", {}),  # a server's console
    }
    for address, (vendor, kind, files) in devices.items():
        for name, value in {"vendor": f"0x{vendor}", "device": "0x1234", "class": f"0x{kind}", **files}.items():
            (tmp_path / address / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / address / name).write_text(f"{value}\n")
    assert [(each.vendor, each.memory_bytes >> 30, each.is_built_in) for each in linux_graphics(tmp_path)] == [
        ("Intel", 0, True),
        ("Intel", 0, False),
        ("AMD", 16, False),
        ("AMD", 4, True),
        ("AMD", 0, True),
        ("NVIDIA", 0, False),
    ]


@pytest.mark.parametrize(
    ("vendor", "name", "is_built_in"),
    [
        ("8086", "Intel(R) UHD Graphics 770", True),
        ("8086", "Intel(R) Arc(TM) Graphics", True),
        ("8086", "Intel(R) Arc(TM) 140V GPU (16GB)", True),
        ("8086", "Intel(R) Arc(TM) B390 GPU", True),
        ("8086", "Intel(R) Arc(TM) A380 Graphics", False),
        ("8086", "Intel(R) Arc(TM) B580 Graphics", False),
        ("1002", "AMD Radeon(TM) Graphics", True),
        ("1002", "AMD Radeon(TM) RX Vega 11 Graphics", True),
        ("1002", "AMD Radeon(TM) 780M", True),
        ("1002", "AMD Radeon RX 7900 XTX", False),
        ("1002", "AMD Radeon(TM) RX 7600S", False),
        ("1002", "Radeon RX 580 Series", False),
    ],
)
def test_windows_tells_them_apart_by_name(vendor, name, is_built_in):
    [found] = windows_graphics([{"MatchingDeviceId": rf"PCI\VEN_{vendor}&DEV_1234", "DriverDesc": name}], "")
    assert found.is_built_in == is_built_in


def test_windows_leaves_out_virtual_adapters_and_cards_that_are_gone():
    card = {"MatchingDeviceId": r"PCI\VEN_1002&DEV_744C&REV_C8", "DriverDesc": "RX", "DriverVersion": "32.0"}
    entries = [
        {"MatchingDeviceId": r"pci\ven_10de&dev_1b80", "DriverDesc": "NVIDIA GeForce GTX 1080"},
        {"MatchingDeviceId": "RdpIdd_IndirectDisplay", "DriverDesc": "Microsoft Remote Display Adapter"},
        {},
        card | {"HardwareInformation.qwMemorySize": (24 << 30).to_bytes(8, "little")},
    ]
    present = r"PCI\VEN_1002&DEV_744C&SUBSYS_0E3B1002&REV_C8\6&2a"
    assert windows_graphics(entries, present) == [Graphics("AMD", "RX", 24 << 30, "32.0")]
