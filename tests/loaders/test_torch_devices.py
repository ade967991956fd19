"""Small cards, cards without bf16, and Apple's GPU. torch's answers are stand-ins, and the models run on the CPU."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.support.engines import last_logits
from benchmarks.support.models import write_tiny
from benchmarks.support.scripted import write_folder
from modules.errors import LoadError
from modules.hardware.gpus import Card
from modules.loaders.building import checkpoint, strategies
from modules.loaders.opening import open_model
from modules.loaders.options import LoadOptions
from modules.loaders.planning.default_model import with_default_model
from modules.loaders.planning.files import find_files
from modules.loaders.planning.planner import make_plan
from modules.loaders.planning.probe import Probe
from modules.loaders.planning.worker_probe import WorkerProbe
from modules.loaders.transformers import pretrained
from modules.loaders.transformers.sequential import SequentialLoader
from modules.models.model_files import weight_file_bytes
from tests.support import exllama_stand_in

# The two refusals of aten/src/ATen/mps/MPSAllocator.mm, both plain RuntimeErrors.
MPS_ERRORS = (
    "MPS backend out of memory (MPS allocated: 9.01 GiB, other allocations: 1.02 MiB, max allowed: 9.07 GiB).",
    "Invalid buffer size: 14.00 GiB",
)


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimpleNamespace(capability=(7, 5), free=8e9, error=None)

    def from_pretrained(folder, device_map, **options):
        if gpu.error:
            raise gpu.error
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)

    monkeypatch.setattr("modules.loaders.planning.devices.has_cuda", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=0: gpu.capability)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _=0: (gpu.free, gpu.free))
    monkeypatch.setattr(pretrained, "model_class", lambda _: SimpleNamespace(from_pretrained=from_pretrained))
    monkeypatch.setattr(
        checkpoint, "gpu_loader", lambda module, info, limit, _: strategies.plain_loader(module, info, limit)
    )
    return gpu


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("tiny"), "llama")


def opened(folder, device="cuda"):
    return open_model(LoadOptions(model=str(folder), device=device, ctx_size=128))


@pytest.mark.parametrize(
    ("free", "memory", "options", "expected"),
    [
        (11, 8, {}, "1.7B auto"),
        (3.5, 16, {}, "360M auto"),
        (5.5, 16, {}, "360M auto"),  # the larger one's weights fit, and its cache does not
        (5.5, 16, {"ctx_size": 2048}, "1.7B auto"),
        (11, 16, {"cache_size": 8000}, "360M auto"),
        (1.5, 16, {}, "360M cpu"),
        (1.5, 16, {"device": "cuda"}, "360M cuda"),
        (11, 16, {"device": "cuda:3"}, "1.7B cuda:3"),  # the loader says that there is no such card
        (3.5, 16, {"device": "cpu"}, "1.7B cpu"),
        (11, 8, {"quantize": "int8"}, "360M auto"),  # int8 runs on the CPU
    ],
)
def test_the_default_model_fits_the_machine(gpu, monkeypatch, free, memory, options, expected):
    gpu.free = free * 1e9
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=memory * 1e9))
    chosen = with_default_model(LoadOptions(**options))
    assert f"{chosen.model.split('-')[1]} {chosen.device}" == expected


def test_the_default_model_leaves_room_for_a_named_draft_model(gpu, tmp_path):
    write_folder(tmp_path / "draft")
    os.truncate(tmp_path / "draft/model.safetensors", 10**9)
    gpu.free = 7.5e9
    assert "1.7B" in with_default_model(LoadOptions()).model
    assert "360M" in with_default_model(LoadOptions(draft_model=str(tmp_path / "draft"))).model


def overflowing(folder, family, tensor):
    """What its first layer adds to the residual stream is beyond 65,504, as in Gemma 3."""
    weights = load_file(file := write_tiny(folder, family) / "model.safetensors")
    weights[f"model.layers.0.{tensor}.weight"] *= 5e4 / weights[f"model.layers.0.{tensor}.weight"].abs().max()
    save_file(weights, file, {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("family", "tensor"), [("gemma3_text", "post_feedforward_layernorm"), ("llama", "mlp.down_proj")]
)
def test_what_overflows_in_fp16_gets_a_precision_that_holds(gpu, tmp_path, family, tensor):
    folder, tokens = overflowing(tmp_path, family, tensor), [5, 6, 7]
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens])).logits[0].detach()
    loader = opened(folder)
    assert "32-bit floats on cuda" in loader.info.method
    assert np.allclose(last_logits(loader, tokens, 3), expected, atol=1e-3)
    gpu.free = 0.75 * weight_file_bytes(folder)  # enough in half precision
    with pytest.raises(LoadError, match="GB in 32-bit floats"):
        opened(folder)


def test_gemma_3_is_in_half_precision_only_with_bf16(gpu, tmp_path, tiny):
    gemma = write_tiny(tmp_path, "gemma3_text")
    assert "32-bit floats" in opened(gemma).info.method and "half precision" in opened(tiny).info.method
    gpu.capability = (8, 6)
    assert "half precision" in opened(gemma).info.method


def test_the_estimate_knows_that_gemma_3_takes_twice_the_memory_without_bf16(gpu, tmp_path, monkeypatch):
    options, needs = LoadOptions(model=str(write_tiny(tmp_path, "gemma3_text")), device="cuda"), []
    for gpu.capability in ((8, 6), (7, 5)):
        card = Card("RTX", 580, gpu.capability[0] + gpu.capability[1] / 10, 10**10, 10**10)
        monkeypatch.setattr("modules.loaders.planning.probe.find_cards", lambda card=card: [card])
        estimated, loaded = (make_plan(find_files(options), options, probe) for probe in (Probe(tuple), WorkerProbe()))
        assert (estimated.summary, estimated.memory) == (loaded.summary, loaded.memory)
        needs.append(np.array([estimated.memory.weights, estimated.memory.context]))
    assert needs[0].all() and np.array_equal(2 * needs[0], needs[1])


@pytest.mark.parametrize("message", MPS_ERRORS)
def test_mps_runs_out_of_memory_at_load_and_in_a_pass(gpu, tiny, monkeypatch, message):
    def fail(*_, **__):
        raise RuntimeError(message)

    loader = opened(tiny, "mps")
    loader._module.register_forward_pre_hook(fail)
    with pytest.raises(MemoryError):
        last_logits(loader, [5, 6, 7], 3)
    with monkeypatch.context() as in_the_trial:
        in_the_trial.setattr(strategies, "may_be_packed", lambda _: False)
        in_the_trial.setattr(SequentialLoader, "_logits", fail)
        with pytest.raises(LoadError, match="does not fit on the GPU"):
            opened(tiny, "mps")
    gpu.error = RuntimeError(message)
    with pytest.raises(LoadError, match="does not fit on the GPU"):
        opened(tiny, "mps")


def test_another_error_is_not_taken_for_a_lack_of_memory(gpu, tiny):
    gpu.error = RuntimeError("MPS does not support this operation")
    with pytest.raises(RuntimeError, match="does not support"):
        opened(tiny, "mps")


def test_exllama_gets_the_plans_card_and_context(gpu, tiny, monkeypatch):
    monkeypatch.setattr(checkpoint, "import_exllama", lambda _: exllama_stand_in)
    options = LoadOptions(model=str(tiny), loader="exllamav2", device="cuda:0", ctx_size=64)
    loader = open_model(options)
    assert (loader.info.method, loader.info.context_size) == ("its own quantisation on cuda:0, ExLlamaV2", 64)
    assert loader._only_gpu == 0
    with pytest.raises(LoadError, match="torch finds 1 CUDA devices"):
        open_model(options.changed({"device": "cuda:1"}))
