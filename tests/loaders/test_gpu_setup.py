"""Finding the card, and fitting a model on it. Small scripts stand in for NVIDIA's programs."""

import os
import sys

import pytest

from benchmarks.support.engines import Driver
from benchmarks.support.models import write_tiny
from modules.errors import LoadError
from modules.hardware.gpus import DriverError, find_cards
from modules.hub.locating import locate
from modules.loaders.opening import open_model
from modules.loaders.options import LoadOptions
from modules.loaders.planning import devices
from modules.loaders.planning.estimate import memory_estimate
from modules.setup.graphics import Graphics
from modules.setup.machine import find_machine
from tests.support import exllama_stand_in
from tests.support.servers import MODEL

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-ins are shell scripts")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def program(name, output, status=0):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{output}'\nexit {status}\n")
        (tmp_path / name).chmod(0o755)

    def machine(*cards, driver="580.65.06", nvcc="13.0", status=0):
        """A card is its compute capability and its free megabytes."""
        rows = [f"{n}, GPU-{n}f, Card {n}, {driver}, {cc}, 24564, {free}" for n, (cc, free) in enumerate(cards)]
        program("nvidia-smi", "\n".join(rows) or "Driver/library version mismatch", status)
        program("nvcc", f"Cuda compilation tools, release {nvcc}, V{nvcc}.88" if nvcc else "")

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return machine


def test_the_machine_is_described_from_the_driver_and_the_toolkit(machine):
    machine((8.6, 1), driver="550.54", nvcc="12.4")
    found = find_machine()
    assert found.cuda_card == Graphics("NVIDIA", "Card 0", 24564 << 20, "550", capability=8.6)
    assert found.cuda_toolkit == (12, 4)
    machine((8.6, 2), driver="550.54", nvcc="12.4")
    assert find_machine() == found  # Free memory is no change of machine.


def test_a_broken_driver_and_hidden_cards(machine, monkeypatch):
    machine(status=18)
    with pytest.raises(DriverError, match="version mismatch"):
        find_cards()
    machine((8.6, 1), (8.9, "[N/A]"))
    for visible, names in (("1,0", ["Card 1", "Card 0"]), ("GPU-1f", ["Card 1"]), ("", []), ("-1", [])):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert [card.name for card in find_cards()] == names


def test_the_estimate_knows_the_card(machine):
    machine((8.6, 1000), (8.9, 1200))
    assert memory_estimate(LoadOptions(model=str(locate(MODEL)), device="cuda")).startswith("Needs about 0.9 GB")
    estimate = memory_estimate(LoadOptions(model=str(locate(MODEL)), device="cuda:1"))
    assert estimate.endswith("1.3 GB is free now on the Card 1.")


def test_apples_gpu_is_a_device(monkeypatch):
    with pytest.raises(LoadError, match="no Apple GPU"):
        open_model(LoadOptions(model=MODEL, device="MPS"))
    monkeypatch.setattr(devices, "is_apple_silicon", lambda: True)
    monkeypatch.setattr(devices, "_has_mps", lambda: True)
    assert [devices.torch_device(LoadOptions(quantize=kind)) for kind in ("auto", "int8")] == ["mps", "cpu"]


@pytest.mark.parametrize("cure", ["no_sdpa", "no_flash_attn", None])
def test_exllama_never_reads_a_prompt_without_a_mask(tmp_path, monkeypatch, caplog, cure):
    options = LoadOptions(model=str(write_tiny(tmp_path, "llama")), ctx_size=64)
    expected = Driver(open_model(options.changed({"quantize": "none", "device": "cpu"}))).text(
        "A b c d", top_k=1, max_tokens=4
    )
    monkeypatch.setattr(exllama_stand_in.ExLlamaV2, "masks_prompts", lambda own: cure and getattr(own.config, cure))
    loader = exllama_stand_in.open_loader(tmp_path, 64)
    assert Driver(loader).text("A b c d", top_k=1, max_tokens=4) == expected
    assert ("Not using flash-attn" in caplog.text) == (cure != "no_sdpa")
    assert loader.info.method.endswith("one token at a time") == (cure is None)


def test_exllama_keeps_to_one_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda _: (8 << 30, 0))
    loader = exllama_stand_in.open_loader(write_tiny(tmp_path, "llama"), 64, only_gpu=1)
    Driver(loader)
    assert loader._model.gpu_split == [0, 8]
