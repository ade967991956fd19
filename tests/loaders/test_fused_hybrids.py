"""Each kind of cache on the fused step, under the engine, with real kernels and tiny random models."""

import numpy as np
import pytest

from benchmarks.support.engines import Driver
from benchmarks.support.models import write_tiny
from benchmarks.support.tiny_models import write_shrunk
from modules.engine.messages import Steering
from modules.loaders.batch import BLOCK_SIZE
from modules.sampling.records import Reporting
from tests.support.families import CASES, DISTINCT_CONFIGS, TOKENS, opened

PLAIN = {"ban_eos_token": True, "speculate": "off"}
TWO_TOKENS = {"logit_bias": {"500": 100, "501": 100}, "temperature": 5}  # Such a text repeats itself by chance.
LOGPROBS = {"reporting": Reporting(0)}


@pytest.fixture(
    scope="module",
    params=["qwen3_5_text", "gemma3_text", *(pytest.param(name, marks=pytest.mark.slow) for name in DISTINCT_CONFIGS)],
)
def loader(request, tmp_path_factory):
    folder, name = tmp_path_factory.mktemp("tiny"), request.param
    return opened(
        write_tiny(folder, name, **CASES[name]) if name in CASES else write_shrunk(folder, name), ctx_size=2048
    )


def logprobs(result):
    return [record.logprob for record in result.records]


def test_a_turn_that_drops_the_thinking_reads_little_and_gives_the_same_bits(loader):
    """The template opens the thinking in the first prompt's last tokens, and leaves those out of the second prompt."""
    driver, first, second = Driver(loader), TOKENS[:700], TOKENS[:697] + TOKENS[1000:1100]
    driver.run(first, max_tokens=400, **PLAIN)
    cached = driver.run(second, LOGPROBS, max_tokens=8, **PLAIN)
    assert 697 - 32 <= cached.last.cached_tokens <= 697
    assert logprobs(cached) == logprobs(Driver(loader).run(second, LOGPROBS, max_tokens=8, **PLAIN))


def test_drafts_give_the_same_bits(loader):
    fields = {"max_tokens": 150, "ban_eos_token": True, **TWO_TOKENS}
    plain, drafted = (Driver(loader).run(TOKENS[:90], LOGPROBS, speculate=each, **fields) for each in ("off", "lookup"))
    assert logprobs(plain) == logprobs(drafted)
    assert 0 < drafted.last.accepted_tokens < drafted.last.drafted_tokens


def test_a_reply_with_a_banned_phrase_taken_back_is_that_of_a_fresh_reading(loader):
    prompt, fields = TOKENS[:90], {"max_tokens": 120, **TWO_TOKENS, **PLAIN}
    phrase = b"".join(loader.info.vocabulary.token_bytes[token] for token in (500, 501, 500)).decode()
    assert phrase in Driver(loader).text(prompt, **fields)
    driver = Driver(loader)
    text = prompt + driver.run(prompt, banned_strings=[phrase], **fields).tokens
    assert phrase.encode() not in b"".join(loader.info.vocabulary.token_bytes[token] for token in text[90:])
    cached = driver.run(text, LOGPROBS, max_tokens=4, **PLAIN)
    assert cached.last.cached_tokens > 170
    assert logprobs(cached) == logprobs(Driver(loader).run(text, LOGPROBS, max_tokens=4, **PLAIN))


def test_replies_in_one_batch_keep_their_own_dials(loader):
    vector = np.random.default_rng(0).normal(0, 1, loader.hidden_states_shape).astype(np.float32)
    choices = [LOGPROBS, LOGPROBS | {"steering": Steering(vector)}, LOGPROBS | {"steering": Steering(-vector)}]
    driver = Driver(loader)
    results = [driver.submit(TOKENS[:150], options, max_tokens=20, **PLAIN) for options in choices]
    driver.finish()
    assert len({tuple(logprobs(result)) for result in results}) == 3
    for options, result in zip(choices, results, strict=True):
        assert logprobs(result) == logprobs(Driver(loader).run(TOKENS[:150], options, max_tokens=20, **PLAIN))


@pytest.mark.slow
def test_gemma_at_32k_tokens_holds_little_more_than_its_layers_need(tmp_path):
    sizes = {"num_hidden_layers": 6, "num_attention_heads": 1, "num_key_value_heads": 1, "sliding_window": 1024}
    loader = opened(write_tiny(tmp_path, "gemma3_text", max_position_embeddings=32_768, **sizes), ctx_size=32_768)
    driver = Driver(loader)
    driver.engine.cache.check_integrity = lambda is_idle: None  # It would take most of the time.
    assert len(driver.run((TOKENS * 8)[:32_700], max_tokens=BLOCK_SIZE, **PLAIN).tokens) == BLOCK_SIZE
    needed = 32_768 * loader.token_bytes + 1024 * loader.window_token_bytes
    assert loader.window_token_bytes == 5 * loader.token_bytes
    assert needed <= loader.cache_bytes <= 1.2 * needed
