"""Finding a model's files, choosing its loader, and saying what is wrong."""

import json
import os
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch

from benchmarks.support.engines import Driver, last_logits
from benchmarks.support.models import write_tiny
from modules.errors import LoadError
from modules.hub import locating
from modules.loaders import extras
from modules.loaders.opening import open_model
from modules.loaders.options import LoadOptions
from modules.loaders.planning.files import format_of
from tests.support.mock_hub import CONTENT
from tests.support.servers import REAL, Server


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("models") / "tiny", "llama")


@pytest.fixture
def copy(tiny, tmp_path):
    def copy(**changes):
        folder = shutil.copytree(tiny, tmp_path / "copy")
        (folder / "config.json").write_text(json.dumps(json.loads((tiny / "config.json").read_text()) | changes))
        return folder

    return copy


def test_ways_to_name_a_local_model(tiny):
    assert (
        locating.locate(str(tiny))
        == locating.locate(str(tiny / "model.safetensors"))
        == locating.locate("tiny", str(tiny.parent))
        == tiny
    )
    assert locating.local_models(tiny.parent) == ["tiny"]
    with pytest.raises(LoadError, match="no file or folder"):
        locating.locate(str(tiny / "missing"))


@pytest.mark.parametrize("method", ["exl2", "gptq"])
def test_exllama_is_chosen_from_the_files(copy, method):
    folder = copy(quantization_config={"quant_method": method})
    assert format_of(folder) == "exllamav2"
    with pytest.raises(LoadError, match="needs a CUDA device"):
        open_model(LoadOptions(model=str(folder), device="cpu"))


def test_truncated_files(copy, gguf_file, tmp_path):
    weights, cut = copy() / "model.safetensors", tmp_path / "cut.gguf"
    os.truncate(weights, 100_000)
    cut.write_bytes(gguf_file.read_bytes()[:5_000_000])
    for path in (weights, cut):
        with pytest.raises(LoadError, match=f"{path.name}.*truncated"):
            open_model(LoadOptions(model=str(path)))


def test_a_model_too_big_for_memory(tiny, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    with pytest.raises(LoadError, match=r"needs about .* GB is free.*--quantize int8"):
        open_model(LoadOptions(model=str(tiny), device="cpu", quantize="none"))


def test_a_missing_extra(tmp_path, monkeypatch):
    (tmp_path / "model.gguf").write_bytes(CONTENT)
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    with pytest.raises(extras.MissingExtra, match="install gguf"):
        open_model(LoadOptions(model=str(tmp_path)))


def test_remote_code_runs_only_when_trusted(copy, tmp_path):
    folder = copy(model_type="novel", auto_map={"AutoConfig": "novel.Config"})
    (folder / "novel.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nraise ValueError('it ran')")
    with pytest.raises(LoadError, match="--trust-remote-code"):
        open_model(LoadOptions(model=str(folder)))
    assert not (tmp_path / "ran").exists()
    with pytest.raises(ValueError, match="it ran"):
        open_model(LoadOptions(model=str(folder), trust_remote_code=True))


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_lora(tiny, tmp_path, quantize):
    import peft
    import transformers

    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, lora_alpha=32)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tiny), config)
    adapted.save_pretrained(tmp_path)
    expected = adapted(torch.tensor([[5, 6, 7]])).logits[0].detach().numpy()
    options = LoadOptions(model=str(tiny), device="cpu", quantize=quantize)
    loaders = (open_model(options.changed({"lora": lora})) for lora in (str(tmp_path), None))
    errors = [(last_logits(loader, [5, 6, 7], 3) - expected).std() for loader in loaders]
    assert errors[0] < 0.06 * expected.std() < errors[1] / 4


def test_a_checkpoint_that_is_quantised_already(tiny, tmp_path):
    first = open_model(LoadOptions(model=str(tiny), device="cpu", quantize="nf4"))
    first._module.save_pretrained(shutil.copytree(tiny, tmp_path / "nf4"))
    second = open_model(LoadOptions(model=str(tmp_path / "nf4"), device="cpu"))
    assert "its own quantisation" in second.info.method
    assert (
        Driver(first).run("x", max_tokens=5, do_sample=False).tokens
        == Driver(second).run("x", max_tokens=5, do_sample=False).tokens
    )


def test_the_encoder_runs_once():
    loader, runs = open_model(LoadOptions(model="google-t5/t5-small", device="cpu")), []
    loader._module.get_encoder().register_forward_hook(lambda *_: runs.append(1))
    assert (
        Driver(loader).text("translate English to German: The house is small.", do_sample=False)
        == " Das Haus ist klein."
    )
    assert runs == [1]


@pytest.mark.slow
def test_a_gguf_file_chats_over_http(gguf_file, tmp_path):
    with Server(tmp_path, "--model", gguf_file, "--ctx-size", 1024, command=REAL) as server:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.client.chat.completions.create(model="", messages=messages, temperature=0, max_tokens=20, n=3)
        assert all("Paris" in choice.message.content for choice in reply.choices)
        wide = server.complete(["a " * 600, "b " * 600], max_tokens=300, speculate="jacobi", stop=["a", "b"])
        assert wide["usage"]["prompt_tokens"] > 1200
