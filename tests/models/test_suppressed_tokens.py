"""The tokens that a checkpoint's `generation_config.json` suppresses."""

import json

import numpy as np
import pytest
import transformers

from benchmarks.support.models import write_tiny
from modules.loaders.torch_common.description import describe
from modules.sampler_hijack import Sampler, SamplerInput
from modules.settings import Settings


@pytest.mark.slow
def test_a_suppressed_token_is_never_chosen(tmp_path):
    folder = write_tiny(tmp_path / "tiny", "llama")
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [100, 10**9]}))
    vocabulary = describe(folder, transformers.AutoConfig.from_pretrained(folder), "tiny", "", 512).vocabulary
    logits = np.zeros(len(vocabulary), np.float32)
    logits[[100, 200]] = 9, 1
    chain = Sampler(vocabulary).chain(Settings(temperature=0), SamplerInput([0]))
    chain.advance(logits)
    assert vocabulary.suppressed == {100} and chain.reply == [200]
