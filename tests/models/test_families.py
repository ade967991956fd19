"""The fused step against transformers, for each family and for all that a spec can say."""

import json
import logging

import numpy as np
import pytest
import torch
import transformers

from benchmarks.support.engines import last_logits
from benchmarks.support.models import write_tiny
from benchmarks.support.real_configs import NAMES, real_config
from modules.models.config_json import spec_from_config
from modules.models.families import all_families
from modules.models.sizes import KvShape
from tests.support.families import CASES, ROPES, TOKENS, long_rope, opened

FAMILIES = [family.model_type for family in all_families() if family.model_type]


@pytest.fixture(autouse=True)
def log_everything(caplog):
    caplog.set_level(logging.INFO, "modules")


def assert_agrees(loader, folder, length):
    """The rows that are compared lie on both sides of a window of 100, or of 4,096."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    rows = min(length, 250)
    with torch.inference_mode():
        expected = reference(torch.tensor([TOKENS[:length]]), logits_to_keep=rows, use_cache=False).logits[0].numpy()
    errors = last_logits(loader, TOKENS[:length], rows) - expected
    assert np.abs(errors).max() < 1e-3 * expected.std()


def test_each_family_has_a_case_or_a_real_configuration():
    real = {(config := real_config(name)).get("text_config", config)["model_type"] for name in NAMES}
    assert set(FAMILIES) == CASES.keys() | real


@pytest.mark.parametrize("family", CASES)
def test_a_family(tmp_path, caplog, family):
    loader = opened(write_tiny(tmp_path, family, max_position_embeddings=8192, **CASES[family]))
    assert "fused" in loader.info.method and "Trying" not in caplog.text
    for length in (200, 4300):
        assert_agrees(loader, tmp_path, length)
    exact, rough = (last_logits(each, TOKENS[:200], 200) for each in (loader, opened(tmp_path, "int8")))
    assert 0 < np.median((rough - exact).std(axis=1)) < 0.08 * exact.std()


def test_the_context_size_chooses_longropes_factors(tmp_path):
    write_tiny(tmp_path, "phi3", **long_rope())
    short, long = (opened(tmp_path, ctx_size=size) for size in (256, 512))
    assert "fused" in short.info.method
    assert_agrees(short, tmp_path, 200)
    assert_agrees(long, tmp_path, 300)


@pytest.mark.parametrize("rope", ROPES)
@pytest.mark.slow
def test_scaled_rope(tmp_path, caplog, rope):
    loader = opened(write_tiny(tmp_path, "llama", max_position_embeddings=8192, rope_parameters=dict(ROPES[rope])))
    assert "fused" in loader.info.method and "Trying" not in caplog.text
    assert_agrees(loader, tmp_path, 4300)


@pytest.mark.parametrize(
    ("family", "said"),
    [
        *((family, {}) for family in FAMILIES),
        *((family, {"use_sliding_window": True, "sliding_window": 9}) for family in FAMILIES),
        *((family, {"rope_scaling": {"type": "yarn", "factor": 2.0}}) for family in [*CASES, "gpt_oss", "ministral3"]),
    ],
    ids=str,
)
def test_what_a_config_leaves_out_is_what_transformers_assumes(family, said):
    sizes = {"vocab_size": 9, "hidden_size": 2048, "intermediate_size": 64, "num_attention_heads": 32}
    stored = {"model_type": family, "num_hidden_layers": 32, "max_position_embeddings": 99, **sizes, **said}
    if family == "phi3" and "rope_scaling" in said:  # it takes no other scaling
        stored["rope_scaling"] = {"type": "su", "short_factor": [1.0] * 32, "long_factor": [2.0] * 32}
    if family == "gemma3_text" and "rope_scaling" in said:  # transformers overlooks the older name here
        stored["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    completed = transformers.AutoConfig.for_model(**json.loads(json.dumps(stored))).to_dict()
    assert vars(spec_from_config(stored)) | {"unread": ()} == vars(spec_from_config(completed)) | {"unread": ()}


def test_an_unknown_key_gets_a_trial(tmp_path, caplog):
    loader = opened(write_tiny(tmp_path, "llama", novel_setting=3), "int8")
    assert "fused" in loader.info.method and "no test covers novel_setting" in caplog.text


def test_a_fused_step_that_fails_its_trial_is_not_used(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("modules.loaders.cpu.mlp.GATE_ACTIVATIONS", {"relu": 0})  # The step then takes SiLU for it.
    loader = opened(write_tiny(tmp_path, "llama", hidden_act="relu", novel_setting=3), "int8")
    assert "packed batch" in loader.info.method and "Not using the fused step" in caplog.text


@pytest.mark.parametrize(
    "changes",
    [{"hidden_act": "gelu"}, {"head_dim": 80}, {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}],
    ids=str,
)
def test_what_the_fused_step_cannot_do_runs_on_transformers(tmp_path, changes):
    loader = opened(write_tiny(tmp_path, "llama", **changes))
    assert "transformers' modules" in loader.info.method
    assert_agrees(loader, tmp_path, 200)


def test_weights_that_transformers_has_to_read_reach_the_fused_step(tmp_path):
    write_tiny(tmp_path, "llama", tie_word_embeddings=True)
    torch.save(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    loader = opened(tmp_path)
    assert "fused" in loader.info.method
    assert_agrees(loader, tmp_path, 200)


@pytest.mark.parametrize(
    ("model_type", "shape"),
    [
        ("gpt2", (12, 12, 64)),
        ("t5", (6, 8, 64)),
        ("bart", (12, 16, 64)),
        ("gemma3", (26, 4, 256)),
        ("qwen3_5_text", (8, 4, 256)),
        ("mamba2", (0, 0, 0)),
    ],
)
def test_the_cache_of_any_model_is_read_from_its_config(model_type, shape):
    assert KvShape.from_config(transformers.AutoConfig.for_model(model_type).to_dict()) == shape
