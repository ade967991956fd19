"""GGUF files on the fused step, against transformers and against llama.cpp."""

import ctypes
import logging
import struct

import numpy as np
import pytest

from benchmarks.support.engines import last_logits
from benchmarks.support.models import write_gguf, write_raw_gguf, write_tiny
from modules.errors import LoadError
from modules.loaders.options import LoadOptions
from modules.loaders.planning.files import find_files
from modules.loaders.planning.plan import LoaderName
from modules.loaders.planning.planner import make_plan
from modules.loaders.planning.worker_probe import WorkerProbe
from modules.models.gguf.header import read_tensors
from tests.support.families import CASES, ROPES, TOKENS, assert_batch_invariant, long_rope, opened

pytestmark = pytest.mark.slow

GEMMA = {"query_pre_attn_scalar": 64}
# A family's usual case serves, unless it has something that a GGUF file cannot say or that llama.cpp leaves out.
GGUF_CASES = CASES | {
    "gemma2": CASES["gemma2"] | GEMMA,
    "gemma3_text": CASES["gemma3_text"] | GEMMA | {"sliding_window_pattern": 6, "num_hidden_layers": 6},
    "granite": CASES["granite"] | {"hidden_size": 256},  # The converter drops Granite's `head_dim`.
    "granitemoe": CASES["granitemoe"] | {"hidden_size": 256},
    "phi3": long_rope(),
    "qwen2": {"hidden_size": 256, "max_position_embeddings": 8192, "rope_parameters": ROPES["yarn"]},
    "qwen3": {"head_dim": 128},
    "qwen3_moe": CASES["qwen3_moe"] | {"norm_topk_prob": True},
    "qwen3_5_text": CASES["qwen3_5_text"] | {"num_hidden_layers": 5, "layer_types": None},
    "seed_oss": {"num_attention_heads": 10, "num_key_value_heads": 1},
    "smollm3": {"num_hidden_layers": 4},
}


def spread(logits, expected):
    return np.median((logits - expected).std(axis=1)) / expected.std()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("tiny"), "llama", hidden_size=256, intermediate_size=256)


@pytest.fixture(scope="module")
def tiny_file(tiny):
    return write_gguf(tiny.parent / "tiny.gguf", tiny, "F16")


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"mistral"}))
def test_an_architecture(tmp_path, llama_cpp, name):
    folder = write_tiny(tmp_path / "tiny", name, **GGUF_CASES[name])
    path = write_gguf(tmp_path / "tiny.gguf", folder)
    loaders = [opened(folder, ctx_size=512), *(opened(path, loader=each, ctx_size=512) for each in ("auto", "gguf"))]
    assert "fused" in loaders[1].info.method and "llama.cpp" in loaders[2].info.method
    from_safetensors, logits, theirs = (last_logits(loader, TOKENS[:300], 250) for loader in loaders)
    assert spread(logits, from_safetensors) < 0.005 and spread(logits, theirs) < 0.02


def test_qwen35_with_separate_projections_and_a_block_that_predicts_several_tokens(tmp_path):
    """The converter has written the delta net's projections apart, and later in pairs."""
    joint = write_gguf(tmp_path / "joint.gguf", write_tiny(tmp_path / "tiny", "qwen3_5_text", **CASES["qwen3_5_text"]))
    metadata, places = read_tensors(joint)
    tensors = {name: place.mapped().floats().reshape(place.shape) for name, place in places.items()}
    for first, second, cut in (("attn_qkv", "gate", -6 * 64), ("ssm_beta", "alpha", -6)):
        names = (f"blk.0.{first}.weight", f"blk.0.{first.partition('_')[0]}_{second}.weight")
        tensors.update(zip(names, np.split(tensors.pop(f"blk.0.{first}_{second}.weight"), [cut]), strict=True))
    tensors["blk.2.nextn.enorm.weight"] = np.ones(128, np.float32)
    del metadata["general.architecture"]
    metadata |= {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    metadata |= {"qwen35.attention.recurrent_layers": [True, False, False], "qwen35.attention.head_count_kv": 2}
    loaders = [
        opened(path) for path in (joint, write_raw_gguf(tmp_path / "apart.gguf", "qwen35", metadata, tensors.items()))
    ]
    assert all("fused" in loader.info.method for loader in loaders)
    assert np.array_equal(*(last_logits(loader, TOKENS[:70], 5) for loader in loaders))


def test_longropes_factors_on_llama_cpp_follow_the_context_and_not_the_cache(tmp_path, llama_cpp):
    folder = write_tiny(tmp_path / "tiny", "phi3", **long_rope())
    path = write_gguf(tmp_path / "tiny.gguf", folder)
    short, long = (last_logits(opened(folder, ctx_size=size), TOKENS[:200], 150) for size in (256, 512))
    theirs = last_logits(opened(path, loader="gguf", ctx_size=256), TOKENS[:200], 150)
    assert spread(theirs, short) < 0.02 and spread(theirs, long) > 0.1


@pytest.mark.parametrize("recipe", ["Q4_K_M", "Q2_K", "IQ4_XS", "BF16"])
def test_files_that_llama_cpp_has_quantised(tiny_file, tmp_path, llama_cpp, recipe):
    parameters, path = llama_cpp.llama_model_quantize_default_params(), tmp_path / "small.gguf"
    parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{recipe}")
    assert llama_cpp.llama_model_quantize(bytes(tiny_file), bytes(path), ctypes.byref(parameters)) == 0
    ours, theirs = (opened(path, loader=each, ctx_size=512) for each in ("auto", "gguf"))
    assert "fused" in ours.info.method
    assert spread(*(last_logits(loader, TOKENS[:100], 100) for loader in (ours, theirs))) < 0.08
    assert_batch_invariant(ours)


def test_quantised_experts_are_bit_identical_whatever_the_batch(tmp_path):
    folder = write_tiny(tmp_path / "tiny", "qwen3_moe", **GGUF_CASES["qwen3_moe"])
    assert_batch_invariant(opened(write_gguf(tmp_path / "tiny.gguf", folder, "Q5_1")))


def test_a_split_file(tiny_file, tmp_path):
    metadata, places = read_tensors(tiny_file)
    del metadata["general.architecture"]
    tensors = [(name, place.mapped().floats().reshape(place.shape)) for name, place in places.items()]
    first = write_raw_gguf(tmp_path / "m-00001-of-00002.gguf", "llama", metadata, tensors[:7], "F16")
    write_raw_gguf(tmp_path / "m-00002-of-00002.gguf", "llama", {}, tensors[7:], "F16")
    assert np.array_equal(*(last_logits(opened(path), TOKENS[:9], 9) for path in (first, tiny_file)))


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("TQ2_0", {}, "weights in TQ2_0"),
        ("F16", {"tokenizer.ggml.pre": "falcon"}, "'falcon'"),
        ("F16", {"llama.novel": 1}, "the setting 'novel'"),
        ("F16", {"novel.rotation": 1}, "the setting 'novel.rotation'"),
    ],
)
def test_the_rest_goes_to_llama_cpp(tiny, tmp_path, llama_cpp, caplog, kind, changes, words):
    caplog.set_level(logging.INFO, "modules")
    assert "llama.cpp" in opened(write_gguf(tmp_path / "other.gguf", tiny, kind, changes)).info.method
    assert words in caplog.text


@pytest.mark.parametrize(
    ("key", "is_harmless"),
    [
        *((key, False) for key in ("prism.hadamard.block_size", "xielu.beta", "adapter.type", "tokenizer.novel")),
        *((key, True) for key in ("quantize.imatrix.chunks_count", "mradermacher.quantize_version", "unsloth.note")),
        *((key, True) for key in ("general.quantized_by", "split.count", "tokenizer.chat_template.rag")),
    ],
)
def test_only_keys_that_are_known_to_be_harmless_stay_on_the_fused_step(tiny, tmp_path, key, is_harmless):
    assert gets_the_fused_step(write_gguf(tmp_path / "other.gguf", tiny, "F16", {key: 1})) == is_harmless


@pytest.mark.parametrize(
    "names",
    [
        ["blk.0.attn_q.scale"],
        ["blk.1.attn_q.bias"],
        ["rope_freqs.bias"],
        ["rope_factors_long.weight"],
        ["rope_freqs.weight", "rope_factors_short.weight"],
    ],
)
def test_a_tensor_that_the_fused_step_would_not_read_keeps_a_file_off_it(tiny_file, tmp_path, names):
    metadata, places = read_tensors(tiny_file)
    del metadata["general.architecture"]
    tensors = [(name, place.mapped().floats().reshape(place.shape)) for name, place in places.items()]
    tensors += [(name, np.ones(32, np.float32)) for name in names]
    path = write_raw_gguf(tmp_path / "other.gguf", "llama", metadata, tensors, "F16")
    assert not gets_the_fused_step(path)


def gets_the_fused_step(path):
    options = LoadOptions(model=str(path), device="cpu")
    return make_plan(find_files(options), options, WorkerProbe()).loader is LoaderName.FUSED_STEP


def patched(path, target, name, skipped, form, value):
    data = bytearray(path.read_bytes())
    struct.pack_into(form, data, data.index(name.encode()) + len(name) + skipped, value)
    target.write_bytes(data)
    return target


@pytest.mark.parametrize("loader", ["auto", "gguf"])
@pytest.mark.parametrize(
    ("name", "skipped", "form", "value", "words"),
    [
        ("blk.0.attn_q.weight", 24, "<Q", 2**40, "attn_q.weight' reaches beyond"),
        ("blk.0.attn_q.weight", 24, "<Q", 1, "attn_q.weight' is described wrongly"),
        ("blk.0.attn_q.weight", 12, "<Q", 2**62, "reaches beyond"),
        ("blk.0.attn_q.weight", 12, "<Q", 64, "calls for model.layers.0.self_attn.q_proj.weight"),
        ("blk.0.attn_q.weight", 0, "<I", 2**31, "header"),
        ("llama.block_count", 4, "<I", 3, "calls for model.layers.2"),
        ("llama.block_count", 4, "<I", 2**31, "block_count"),
        ("llama.attention.head_count", 4, "<I", 0, "head_count"),
        ("llama.rope.dimension_count", 4, "<I", 128, "RoPE"),
        ("llama.rope.freq_base", 4, "<f", float("nan"), "freq_base"),
        ("tokenizer.ggml.tokens", 8, "<Q", 2**60, "header"),
    ],
)
def test_a_file_that_lies(tiny_file, tmp_path, loader, name, skipped, form, value, words):
    with pytest.raises(LoadError, match=f"lying.gguf is truncated or damaged .*{words}"):
        opened(patched(tiny_file, tmp_path / "lying.gguf", name, skipped, form, value), loader=loader)
