"""The files of random weights on which Tiller is timed."""

import ctypes
import json

import numpy as np
import pytest

from benchmarks.bandwidth import work_of
from benchmarks.random_model import write_random_model
from benchmarks.support.engines import last_logits
from benchmarks.support.models import write_gguf
from benchmarks.support.tiny_models import write_shrunk
from modules.models.gguf.header import read_tensors
from tests.support.families import TOKENS, opened

pytestmark = pytest.mark.slow


def layout(path):
    """The quantiser drops leading dimensions of 1, so only the lengths of the rows and the sizes are compared."""
    return {name: (place.kind, place.shape[-1], place.size) for name, place in read_tensors(path)[1].items()}


@pytest.mark.parametrize(("name", "recipe"), [("qwen3.5-35b-a3b", "Q4_K_M"), ("gpt-oss-20b", "MXFP4_MOE")])
def test_a_random_file_is_laid_out_as_a_quantised_one_and_gives_ordinary_logits(tmp_path, llama_cpp, name, recipe):
    folder = write_shrunk(tmp_path / "tiny", name, as_published=False)
    floats, quantised = write_gguf(tmp_path / "floats.gguf", folder, "F16"), tmp_path / "quantised.gguf"
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{recipe}")
    assert llama_cpp.llama_model_quantize(bytes(floats), bytes(quantised), ctypes.byref(parameters)) == 0
    path = write_random_model(tmp_path / "random.gguf", json.loads((folder / "config.json").read_text()), recipe)
    assert layout(path) == layout(quantised)
    assert all(place.mapped().data.any() for place in read_tensors(path)[1].values())
    logits = last_logits(opened(path, loader="gguf", ctx_size=512), TOKENS[:40], 40)
    assert 2 < logits.std() < 3 and len(np.unique(logits.argmax(axis=1))) > 20


def test_a_token_reads_only_the_experts_that_it_uses(tmp_path):
    few, many = (
        work_of(
            write_gguf(tmp_path / "tiny.gguf", write_shrunk(tmp_path / "tiny", "lfm2-8b-a1b", num_experts_per_tok=n))
        )
        for n in (1, 4)
    )
    values = 3 * 5 * 3 * 256 * 128  # Five layers each use three more experts of three matrices.
    assert many.bytes_a_token - few.bytes_a_token == 4 * values
    assert many.multiply_adds_a_prompt - few.multiply_adds_a_prompt == 512 * values
