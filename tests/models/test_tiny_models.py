"""The tiny models of real configurations mean the same to transformers and, once converted, to llama.cpp."""

import numpy as np
import pytest
import torch

from benchmarks.support.engines import last_logits
from benchmarks.support.models import write_gguf
from benchmarks.support.real_configs import NAMES, real_config
from benchmarks.support.tiny_models import load_reference, write_shrunk
from tests.support.families import TOKENS, opened

pytestmark = pytest.mark.slow


def reference_logits(folder):
    with torch.no_grad():
        return load_reference(folder)(torch.tensor([TOKENS[:150]]), use_cache=False).logits[0, -50:].numpy()


@pytest.mark.parametrize("name", NAMES)
def test_llama_cpp_agrees_with_transformers(tmp_path, llama_cpp, name):
    changes, tolerance = {}, 0.002
    if name == "gpt-oss-20b":
        # llama.cpp always rounds the ends of YaRN's ramp, and it multiplies MXFP4 experts by 8-bit activations.
        changes, tolerance = {"rope_scaling": real_config(name)["rope_scaling"] | {"truncate": True}}, 0.02
    folder = write_shrunk(tmp_path / "tiny", name, **changes)
    loader = opened(write_gguf(tmp_path / "tiny.gguf", folder), loader="gguf", ctx_size=512)
    expected = reference_logits(folder)
    assert np.median((last_logits(loader, TOKENS[:150], 50) - expected).std(axis=1)) < tolerance * expected.std()


def test_both_forms_of_gpt_oss_hold_the_same_weights(tmp_path):
    packed, floats = (write_shrunk(tmp_path / str(form), "gpt-oss-20b", as_published=form) for form in (True, False))
    assert b"down_proj_blocks" in (packed / "model.safetensors").read_bytes()
    assert b"down_proj_blocks" not in (floats / "model.safetensors").read_bytes()
    assert np.array_equal(reference_logits(packed), reference_logits(floats))
