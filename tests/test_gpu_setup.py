"""Finding the card, choosing builds for it, and fitting a model on it. Small scripts stand in for NVIDIA's programs."""

import importlib.util
import os
import re
import sys

import pytest

from modules.errors import LoadError
from modules.loaders import devices, gpu_setup
from modules.loaders.cards import find_cards
from modules.loaders.estimate import memory_estimate
from modules.loaders.exllama import ExllamaLoader
from modules.loaders.files import locate
from modules.loaders.opening import open_model
from modules.loaders.options import LoadOptions
from tests.support import exllama_stand_in
from tests.support.engines import Driver
from tests.support.models import write_tiny
from tests.support.servers import MODEL, ROOT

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


@pytest.mark.parametrize(
    ("capability", "driver", "nvcc", "torch_build", "backend", "advice"),
    [
        (8.9, "580.65.06", "13.0", "cu130", "CUDA", ""),
        (8.6, "581.29", "12.4", "cu130", "CUDA", ""),
        (8.6, "550.54", "12.4", "cu126", "CUDA", ""),
        (6.1, "580.65", "12.6", "cu126", "CUDA", ""),
        (6.1, "580.65", "13.0", "cu126", "", "for GGUF files: .* Toolkit 12"),
        (8.9, "580.65", "", "cu130", "", "for GGUF files: .* Toolkit 13"),
        (12.0, "580.65", "12.4", "cu130", "", "for GGUF files: .* Toolkit 13"),
        (12.0, "570.86", "12.8", "", "", "driver from 570 to 580"),
        (7.5, "515.43", "11.7", "", "", "driver from 515 to 528"),
        (3.5, "535.1", "", "", "", "GTX 750 or newer"),
    ],
)
def test_the_builds_suit_the_card_and_its_driver(machine, capability, driver, nvcc, torch_build, backend, advice):
    machine((capability, 1), driver=driver, nvcc=nvcc)
    setup = gpu_setup.plan_setup()
    assert (setup.torch_build, setup.llama_backend) == (torch_build, backend)
    assert re.fullmatch(f"The Card 0 will stay idle.*{advice}.*" if advice else "", setup.advice)


def test_a_broken_driver_and_hidden_cards(machine, monkeypatch):
    machine(status=18)
    assert "version mismatch" in gpu_setup.plan_setup().advice
    machine((8.6, 1), (8.9, "[N/A]"))
    for visible, names in (("1,0", ["Card 1", "Card 0"]), ("GPU-1f", ["Card 1"]), ("", []), ("-1", [])):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert [card.name for card in find_cards()] == names


def test_start_installs_for_the_card_once_and_goes_on_after_a_failed_build(machine, tmp_path, capsys):
    spec = importlib.util.spec_from_file_location("start", ROOT / "start.py")
    spec.loader.exec_module(start := importlib.util.module_from_spec(spec))
    start.ENVIRONMENT, start.PYTHON, log = tmp_path, tmp_path / "python", tmp_path / "log"
    start.PYTHON.write_text(f'#!/bin/sh\necho "$CMAKE_ARGS $*" >> {log}\n[ -z "$CUDACXX" -o -e {tmp_path}/mended ]\n')
    start.PYTHON.chmod(0o755)

    def commands(*arguments):
        log.write_text("")
        start._set_up(list(arguments))
        return log.read_text()

    machine((8.6, 1), driver="550.54", nvcc="12.4")
    assert re.search(
        r"cu126 torch==[\d.]+\+cu126\n.*requirements.txt.*\n-DGGML_CUDA=on .*llama-cpp", commands(), re.DOTALL
    )
    assert commands() == "" and capsys.readouterr().out.count("will stay idle for GGUF files") == 2
    (tmp_path / "mended").touch()
    assert "-DGGML_CUDA=on" in commands("install", "gguf") and commands() == ""
    machine((8.6, 1), nvcc="12.4")
    assert commands("--device=cpu") == "" and "+cu130" in commands() and "idle" not in capsys.readouterr().out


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
    loader = ExllamaLoader(exllama_stand_in, tmp_path, options)
    assert Driver(loader).text("A b c d", top_k=1, max_tokens=4) == expected
    assert ("Not using flash-attn" in caplog.text) == (cure != "no_sdpa")
    assert loader.info.method.endswith("one token at a time") == (cure is None)


def test_exllama_keeps_to_one_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda _: (8 << 30, 0))
    loader = ExllamaLoader(exllama_stand_in, write_tiny(tmp_path, "llama"), LoadOptions(device="cuda:1", ctx_size=64))
    Driver(loader)
    assert loader._model.gpu_split == [0, 8]
