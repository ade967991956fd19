"""Tiny models with the makers' own configurations, on the fused step against transformers and against llama.cpp."""

import json
import logging
import re
from concurrent.futures import Future
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from benchmarks.support.engines import Feeder, last_logits
from benchmarks.support.models import write_gguf, write_raw_gguf
from benchmarks.support.real_configs import NAMES, real_config
from benchmarks.support.tiny_models import load_reference, write_shrunk
from modules.loaders.building.build import build
from modules.loaders.cpu.lowering import fits_fused_step
from modules.loaders.options import LoadOptions
from modules.loaders.planning.files import find_files
from modules.loaders.planning.plan import LoaderName
from modules.loaders.planning.planner import make_plan
from modules.loaders.planning.worker_probe import WorkerProbe
from modules.loaders.precision import EXACT
from modules.loaders.vision import ImageSpan, Tile
from modules.models.config_json import spec_from_config
from modules.models.gguf.header import read_tensors
from tests.support.families import DISTINCT_CONFIGS, TOKENS, assert_batch_invariant, opened

ROWS = 250  # These rows lie on both sides of the window, and in a long text on both sides of position 4,096.
MINISTRAL_ROPE = real_config("ministral-3-3b")["text_config"]["rope_parameters"]
# With their real values, these would do next to nothing in a tiny model or a short text.
CHANGES = {
    "gemma-4-31b": {"final_logit_softcapping": 3.0},
    "ministral-3-3b": {"rope_parameters": MINISTRAL_ROPE | {"original_max_position_embeddings": 1024, "factor": 256.0}},
}


@pytest.fixture(autouse=True)
def log_everything(caplog):
    caplog.set_level(logging.INFO, "modules")


def reference_logits(folder, length):
    with torch.inference_mode():
        tokens = torch.tensor([TOKENS[:length]])
        return load_reference(folder)(tokens, use_cache=False, logits_to_keep=ROWS).logits[0, -ROWS:].numpy()


def on_the_step(path, *arguments, **options):
    loader = opened(path, *arguments, **{"ctx_size": 4608} | options)
    assert "fused" in loader.info.method
    return loader


def with_exact_cache(path):
    """A GGUF file's cache is otherwise rounded to 16 bits, which would hide small faults."""
    options = LoadOptions(model=str(path), device="cpu", ctx_size=4608)
    plan = make_plan(find_files(options), options, WorkerProbe())
    assert plan.loader is LoaderName.FUSED_STEP
    return build(replace(plan, precision=EXACT))


def spread(logits, expected):
    """The median is taken because, with any rounding, a token here and there chooses another expert."""
    return np.median((logits - expected).std(axis=1)) / expected.std()


def rewritten(path, change):
    """Returns a copy of a GGUF file of floats, whose tensors `change` has edited."""
    metadata, places = read_tensors(path)
    tensors = {name: place.mapped().floats().reshape(place.shape) for name, place in places.items()}
    change(tensors)
    return write_raw_gguf(path.with_name("other.gguf"), metadata.pop("general.architecture"), metadata, tensors.items())


@pytest.mark.parametrize("name", NAMES)
def test_the_full_size_model_fits_the_step_and_needs_no_trial(name):
    spec = spec_from_config(real_config(name))
    assert fits_fused_step(spec) and not spec.unread


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_model_agrees_with_transformers_and_llama_cpp(tmp_path, caplog, llama_cpp, name):
    folder = write_shrunk(tmp_path / "tiny", name, as_published=name != "gpt-oss-20b", **CHANGES.get(name, {}))
    path = write_gguf(tmp_path / "tiny.gguf", folder)
    exact, rough, from_gguf = on_the_step(folder), on_the_step(folder, "int8"), with_exact_cache(path)
    assert "Trying" not in caplog.text
    for length in (300, 4300) if name in DISTINCT_CONFIGS else (300,):
        expected = reference_logits(folder, length)
        assert spread(last_logits(exact, TOKENS[:length], ROWS), expected) < 2e-5
        assert spread(last_logits(from_gguf, TOKENS[:length], ROWS), expected) < 2e-4
    assert 1e-3 < spread(last_logits(rough, TOKENS[:length], ROWS), expected) < 0.15
    if name == "gpt-oss-20b":  # llama.cpp rounds YaRN's ramp, whatever the file says.
        path = write_gguf(tmp_path / "rounded.gguf", folder, changes={"gpt-oss.rope.scaling.yarn_truncate": True})
    loaders = on_the_step(path), opened(path, loader="gguf", ctx_size=4608)
    # Gemma 4's sharp attention carries one token's other choice of experts on to the tokens after it.
    tolerance = 0.03 if name == "gemma-4-26b-a4b" else 3e-3
    assert spread(*(last_logits(loader, TOKENS[:length], ROWS) for loader in loaders)) < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("name", DISTINCT_CONFIGS)
def test_logits_are_bit_identical_whatever_the_batch_and_the_cache_type(tmp_path, name):
    folder = write_shrunk(tmp_path / "tiny", name)
    path = write_gguf(tmp_path / "tiny.gguf", folder, "Q8_0")
    usual, small = (on_the_step(path, cache_type=each) for each in ("auto", "q8_0"))
    for loader in (usual, small, on_the_step(folder, "int8")):
        assert_batch_invariant(loader)
    assert small.token_bytes < 0.6 * usual.token_bytes
    assert 0 < spread(*(last_logits(loader, TOKENS[:300], ROWS) for loader in (small, usual))) < 0.08


@pytest.mark.slow
def test_gpt_oss_keeps_its_checkpoints_mxfp4(tmp_path, caplog):
    packed, floats = (write_shrunk(tmp_path / str(each), "gpt-oss-20b", as_published=each) for each in (True, False))
    loader, path = on_the_step(packed), write_gguf(tmp_path / "tiny.gguf", packed)
    logits = last_logits(loader, TOKENS[:300], ROWS)
    assert "Trying" not in caplog.text and spread(logits, reference_logits(floats, 300)) < 0.02
    assert spread(logits, last_logits(on_the_step(path), TOKENS[:300], ROWS)) < 0.02
    held = [sum(map(len, each.fused.weights.memory.values())) for each in (loader, on_the_step(floats))]
    assert held[1] - held[0] > 1.4 * (2 * 8 * 3 * 192 * 256)  # Each expert's weight takes 17/32 of a byte, and not 2.


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(DISTINCT_CONFIGS) - {"gpt-oss-20b"}))
def test_a_fine_tune_that_transformers_has_saved(tmp_path, caplog, name):
    folder = write_shrunk(tmp_path / "tiny", name)
    expected = last_logits(on_the_step(folder), TOKENS[:100], 50)
    model = load_reference(folder)
    model._weight_conversions = None  # The saved model is the text model alone, and has that model's names.
    model.save_pretrained(folder)
    assert spread(last_logits(on_the_step(folder), TOKENS[:100], 50), expected) < 1e-5
    assert "Trying" not in caplog.text


@pytest.mark.slow
def test_latent_attention_caches_only_its_latent_vector_and_rotated_key(tmp_path):
    loader = on_the_step(write_shrunk(tmp_path, "glm-4.7-flash"), "int8")
    config = json.loads((tmp_path / "config.json").read_text())
    assert loader.token_bytes == 2 * config["num_hidden_layers"] * (config["kv_lora_rank"] + config["qk_rope_head_dim"])


@pytest.mark.slow
def test_scales_beside_the_weights_multiply_them(tmp_path, llama_cpp):
    """NVFP4 files have a scale for each matrix and for each expert."""

    def move_into_scales(tensors):
        for name in [
            name for name in tensors if re.search(r"(_exps|(up|down)_shexp|attn_[qkv]|ssm_out)\.weight", name)
        ]:
            weights = tensors[name]
            scales = np.linspace(0.5, 2, len(weights) if weights.ndim == 3 else 1, dtype=np.float32)
            tensors[name] = weights / scales.reshape(-1, *[1] * (weights.ndim - 1))
            tensors[name.replace(".weight", ".scale")] = scales
            tensors[name.replace(".weight", ".input_scale")] = scales

    path = write_gguf(tmp_path / "tiny.gguf", write_shrunk(tmp_path / "tiny", "qwen3.5-35b-a3b", as_published=False))
    other = rewritten(path, move_into_scales)
    loaders = on_the_step(other), on_the_step(path), opened(other, loader="gguf")
    scaled, plain, theirs = (last_logits(loader, TOKENS[:100], 50) for loader in loaders)
    assert spread(scaled, plain) < 1e-3 and spread(scaled, theirs) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("glm-4.7-flash", {"deepseek2.expert_gating_func": None}),  # llama.cpp then takes the softmax.
        ("glm-4.7-flash", {"deepseek2.expert_group_count": 4, "deepseek2.expert_group_used_count": 2}),
        ("glm-4.7-flash", {"deepseek2.rope.scaling.type": "yarn", "deepseek2.rope.scaling.factor": 4.0}),
        ("gpt-oss-20b", {"gpt-oss.rope.freq_base_swa": 1e4}),
        ("lfm2-1.2b", {"lfm2.attention.sliding_window": 30}),
        ("lfm2-8b-a1b", {"lfm2moe.expert_gating_func": 1}),
    ],
    ids=str,
)
def test_variants_that_the_step_lacks_go_to_llama_cpp(tmp_path, llama_cpp, name, changes):
    path = write_gguf(tmp_path / "tiny.gguf", write_shrunk(tmp_path / "tiny", name), changes=changes)
    assert "llama.cpp" in opened(path, ctx_size=512).info.method


@pytest.mark.slow
@pytest.mark.parametrize(("name", "is_bidirectional"), [("gemma-4-e2b", False), ("gemma-4-31b", True)])
def test_gemma_4_reads_an_images_features(tmp_path, name, is_bidirectional):
    """An image's tokens take the padding's embeddings for each layer, and see each other only in the window layers."""
    folder, features = write_shrunk(tmp_path, name), Future()
    features.set_result(np.random.default_rng(0).normal(0, 1, (30, 256)).astype(np.float32))
    span = ImageSpan(Mock(digest="00"), 0, Tile(30, 30, is_bidirectional=is_bidirectional), start=10)
    feeder, image = Feeder(on_the_step(folder)), slice(span.start, span.end)
    sequence = feeder.start(TOKENS[:60])
    sequence.images, sequence.features = (span,), {span: features}

    model, tokens = load_reference(folder), torch.tensor([TOKENS[:60]])
    causal = torch.ones(1, 1, 60, 60, dtype=torch.bool).tril()
    masks = {"full_attention": causal, "sliding_attention": causal.clone()}
    masks["sliding_attention"][..., image, image] |= is_bidirectional
    with torch.no_grad():
        tokens[0, image] = 0
        embeddings = model.model.embed_tokens(tokens)
        embeddings[0, image] = torch.from_numpy(features.result())
        for_layers = model.model.get_per_layer_inputs(tokens) if model.config.hidden_size_per_layer_input else None
        expected = model(inputs_embeds=embeddings, per_layer_inputs=for_layers, attention_mask=masks, use_cache=False)
    assert spread(feeder.feed((sequence, 60, 20)), expected.logits[0, -20:].numpy()) < 2e-5
