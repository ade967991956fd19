"""What every loader must do, each against transformers' plain forward pass in 32-bit floats."""

import dataclasses
import itertools
import pickle
import re

import numpy as np
import pytest
import torch
import transformers

from benchmarks.support.engines import Driver, Feeder
from benchmarks.support.models import write_tiny
from modules.hub.locating import locate
from modules.loaders.opening import open_model
from modules.loaders.options import LoadOptions
from modules.text.matcher import common_length
from tests.support import exllama_stand_in
from tests.support.families import TEXT
from tests.support.servers import MODEL
from tests.support.steering import assert_steers

pytestmark = pytest.mark.slow

SLIDING = {"sliding_window": 24, "max_position_embeddings": 512}
ENCODER = {
    "d_model": 64,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
}
ENCODER |= {
    "encoder_ffn_dim": 96,
    "decoder_ffn_dim": 96,
    "init_std": 0.1,
    "decoder_start_token_id": 2,
    "hidden_size": 64,
}
GATED_T5 = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "decoder_start_token_id": 0}
GATED_T5 |= {"num_decoder_layers": 2, "d_ff": 96}
LFM2 = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False, "head_dim": 32}
QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
QWEN3_5 |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
FALCON_H1 = {"mamba_d_ssm": 128, "mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 32}
DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}


@dataclasses.dataclass
class Kind:
    model: str
    way: str
    quantize: str = "none"
    tolerance: float = 1e-3  # as a share of the logits' spread
    tiny: dict | None = None
    device: str = "cpu"
    can_rollback: bool = True
    options: dict = dataclasses.field(default_factory=dict)


KINDS = {
    "exact": Kind(MODEL, "fused"),
    "int8": Kind(MODEL, "int8 on the CPU, the fused", "int8", 0.08),
    "gguf": Kind(MODEL, "Q8_0.*fused", "auto", 0.08),
    "gguf, llama.cpp": Kind(MODEL, "llama.cpp", "auto", 0.08, options={"loader": "gguf"}),
    "gguf, llama.cpp, q8_0": Kind(MODEL, "llama.cpp", "auto", 0.1, options={"loader": "gguf", "cache_type": "q8_0"}),
    "mixtral": Kind("mixtral", "fused", tiny={}),
    "gpt2": Kind("distilbert/distilgpt2", "packed"),
    "gpt2 int8": Kind("distilbert/distilgpt2", "int8.*packed", "int8", 0.08),
    "t5": Kind("google-t5/t5-small", "T5.*packed"),
    "t5 int8": Kind("google-t5/t5-small", "int8.*T5.*packed", "int8", 0.08),
    "gated t5": Kind("t5", "T5.*packed", tiny=GATED_T5),
    "bart": Kind("bart", "one sequence", tiny=ENCODER),
    "marian": Kind("marian", "one sequence", tiny=ENCODER | {"decoder_vocab_size": 49152}),
    "mistral": Kind("mistral", "fused", tiny=SLIDING),
    "qwen2": Kind("qwen2", "fused", tiny=SLIDING | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": Kind("qwen3", "fused", tiny={"head_dim": 128, "intermediate_size": 200}),
    "qwen3 int8": Kind("qwen3", "int8.*fused", "int8", 0.08, tiny={"head_dim": 128}),
    "smollm3": Kind("smollm3", "fused", tiny={"no_rope_layers": [1, 0]}),
    "gemma2": Kind("gemma2", "packed", tiny=SLIDING | {"attn_logit_softcapping": 2.0, "head_dim": 48}),
    "window, unpacked": Kind("mistral", "one sequence", tiny=SLIDING | DYNAMIC_ROPE),
    "lfm2": Kind("lfm2", "one sequence", tiny=LFM2, can_rollback=False),
    "gguf lfm2": Kind("lfm2", "llama.cpp", tolerance=0.01, tiny=LFM2, can_rollback=False),
    "qwen3.5": Kind("qwen3_5_text", "one sequence", tiny=QWEN3_5, can_rollback=False),
    "falcon-h1": Kind("falcon_h1", "one sequence", tiny=FALCON_H1, can_rollback=False),
    "mamba": Kind("mamba", "one (sequence|token)", tiny={}, can_rollback=False),
    "exllama": Kind("llama", "ExLlamaV2", tiny={}),
    "cuda": Kind(MODEL, "half precision on cuda.*fused layers with Triton", "auto", 0.08, device="cuda"),
    "nf4": Kind("llama", "nf4", "nf4", 0.02, tiny={}),
    "cuda nf4": Kind(MODEL, "nf4 on cuda.*fused layers with Triton", "nf4", 0.1, device="cuda"),
}


@dataclasses.dataclass
class Subject:
    name: str
    kind: Kind
    loader: object
    reference: object
    tokens: list
    source: tuple
    options: LoadOptions

    def expected(self, tokens, source=None):
        source, fed = torch.tensor([source or self.source]), torch.tensor([tokens])
        inputs = {"input_ids": source, "decoder_input_ids": fed} if self.source else {"input_ids": fed}
        with torch.inference_mode():
            return self.reference(**inputs, use_cache=False).logits[0].numpy()

    def assert_close(self, logits, expected):
        assert logits.dtype == np.float32 and logits.shape == expected.shape
        assert (logits - expected).std(axis=1).mean() <= self.kind.tolerance * expected.std(axis=1).mean()


@pytest.fixture(
    scope="module", params=[pytest.param(n, marks=[pytest.mark.gpu] * (k.device != "cpu")) for n, k in KINDS.items()]
)
def subject(request, tmp_path_factory):
    name, kind = request.param, KINDS[request.param]
    folder = (
        locate(kind.model)
        if kind.tiny is None
        else write_tiny(tmp_path_factory.mktemp("tiny"), kind.model, **kind.tiny)
    )
    if kind.way == "llama.cpp":
        request.getfixturevalue("llama_cpp")
    path = request.getfixturevalue("as_gguf")(folder) if "gguf" in name else folder
    options = LoadOptions(model=str(path), device=kind.device, quantize=kind.quantize, ctx_size=512, **kind.options)
    loader = exllama_stand_in.open_loader(folder, 512) if name == "exllama" else open_model(options)
    auto = transformers.AutoModelForSeq2SeqLM if loader.info.decoder_start else transformers.AutoModelForCausalLM
    arguments = {"dtype": torch.float32, "attn_implementation": "eager", "device_map": "cpu"}
    if kind.quantize == "nf4":  # too far from the floats for them to show a fault
        arguments["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    reference = auto.from_pretrained(folder, **arguments)
    tokens = loader.info.vocabulary.encode_prompt(TEXT)
    assert len(tokens) > 66  # more than a block of the cache
    source = tuple(tokens[-20:]) if loader.info.decoder_start else ()
    return Subject(name, kind, loader, reference, tokens, source, options)


def test_says_how_it_runs(subject):
    assert re.search(subject.kind.way, subject.loader.info.method)
    assert subject.loader.can_rollback == subject.kind.can_rollback == (subject.loader.state_bytes == 0)


def test_the_tokenizer_travels(subject):
    assert pickle.loads(pickle.dumps(subject.loader.info)).vocabulary.encode_prompt(TEXT) == subject.tokens


def test_uneven_batches_in_chunks(subject):
    """The first sequence's two blocks do not follow each other."""
    feeder = Feeder(subject.loader, megabytes=0)
    a, b = (feeder.start(tokens, subject.source) for tokens in (subject.tokens, subject.tokens[5:30]))
    expected_a, expected_b = subject.expected(a.tokens), subject.expected(b.tokens)
    assert len(feeder.feed((a, 30, 0))) == 0
    subject.assert_close(feeder.feed((b, 20, 3), (a, 66, 36)), np.concatenate([expected_b[17:20], expected_a[30:66]]))
    subject.assert_close(feeder.feed((a, 67, 1), (b, 23, 3)), np.concatenate([expected_a[66:67], expected_b[20:23]]))


def test_a_fork_and_a_cut_leave_each_sequence_its_own_past(subject):
    feeder, tokens = Feeder(subject.loader, megabytes=0), subject.tokens
    first = feeder.start(tokens, subject.source)
    feeder.feed((first, 35, 0))
    feeder.feed((first, 65, 0))
    fork = feeder.start(tokens[:40] + tokens[3:9], subject.source, reusable=45)
    assert subject.source or fork.num_computed == (40 if subject.kind.can_rollback else 35)
    subject.assert_close(feeder.feed((fork, 46, 6)), subject.expected(fork.tokens)[40:])
    subject.assert_close(feeder.feed((first, 67, 2)), subject.expected(tokens)[65:67])
    for length in (37, 10):
        feeder.cache.commit(first, length)
        assert first.num_computed == (length if subject.kind.can_rollback else length // 35 * 35)
        first.tokens = tokens[:length] + tokens[20:25]
        subject.assert_close(feeder.feed((first, length + 5, 5)), subject.expected(first.tokens)[length:])


def test_control_vectors_and_states(subject):
    cannot = subject.source or subject.kind.way == "ExLlamaV2"
    assert (subject.loader.hidden_states_shape is None) == bool(cannot)
    if not cannot:
        first_layer = int(subject.kind.way == "llama.cpp")  # it has no direction for the first
        assert_steers(subject.loader, subject.reference, subject.tokens[:12], 1.5 * subject.kind.tolerance, first_layer)


def assert_greedy(subject, prompt, reply):
    """Where the weights are rounded, a token may be the runner-up, but only in a near tie."""
    start = subject.loader.info.decoder_start
    rows = subject.expected([*(start or prompt), *reply], prompt)[len(start or prompt) - 1 : -1]
    regrets = (rows.max(1) - rows[range(len(reply)), reply]) / rows.std(1)
    assert regrets.max() <= 2 * subject.kind.tolerance and (regrets == 0).mean() >= 0.8


def test_greedy_text(subject):
    driver, vocabulary = Driver(subject.loader, cache_megabytes=0), subject.loader.info.vocabulary
    prompts = ["translate English to German: The house is small.", "summarize: " + TEXT[:150], "def fibonacci(n):"]
    fields = {"do_sample": False, "max_tokens": 10}
    batched = [driver.submit(prompt, **fields) for prompt in prompts]
    driver.finish()
    for prompt, result in zip(prompts, batched, strict=True):
        assert len(result.tokens) == 10 or subject.source
        alone = driver.run(prompt, **fields).tokens
        for reply in (result.tokens, alone):
            assert_greedy(subject, vocabulary.encode_prompt(prompt), reply)
        if subject.kind.tolerance <= 1e-3:
            tokens = torch.tensor([vocabulary.encode_prompt(prompt)])
            expected = subject.reference.generate(tokens, do_sample=False, max_new_tokens=10, forced_eos_token_id=None)
            expected = expected[0, 1 if subject.source else tokens.shape[1] :].tolist()
            assert result.tokens == alone == [token for token in expected if token not in vocabulary.end_tokens]
    if subject.kind.model == MODEL:
        assert driver.text("The capital of France is", **fields).startswith(" Paris")
    if subject.kind.model == "google-t5/t5-small":
        assert driver.text(prompts[0], **fields) == " Das Haus ist klein."


@pytest.mark.parametrize("subject", [name for name, kind in KINDS.items() if not kind.can_rollback], indirect=True)
@pytest.mark.parametrize("method", ["lookup", "draft"])
def test_drafts_on_a_recurrent_model_leave_the_text_and_read_little_again(subject, method, monkeypatch):
    """The draft model is the same one, and so is recurrent too. Each fifth of its guesses is made wrong."""
    prompt, fed, passes = subject.tokens[:40], [], itertools.count()
    fields = {"max_tokens": 60, "speculate_block": 4, "temperature": 5}
    fields["logit_bias"] = dict.fromkeys(prompt[:2], 100)  # so that the reply repeats itself, and lookup has guesses
    expected = Driver(subject.loader, cache_megabytes=0).run(prompt, speculate="off", **fields).tokens
    if draft := open_model(subject.options) if method == "draft" else None:
        guess, wrong = draft.forward, 500 * (np.arange(len(draft.info.vocabulary)) == 7).astype(np.float32)
        monkeypatch.setattr(draft, "forward", lambda batch: guess(batch) + wrong * (next(passes) % 5 == 0))
    driver, forward = Driver(subject.loader, cache_megabytes=0, draft_loader=draft), subject.loader.forward
    monkeypatch.setattr(subject.loader, "forward", lambda batch: fed.append(batch.feeds[0]) or forward(batch))
    result = driver.run(prompt, speculate=method, **fields)
    assert result.tokens == expected and 0 < result.last.accepted_tokens < result.last.drafted_tokens
    read_again = [len(feed.tokens) - feed.rows for feed in fed if feed.end > len(prompt)]
    assert 0 < max(read_again) < 16


def test_a_grammar_and_a_ban(subject):
    fields = {"regex": "(yes|no)( yes| no){3}", "banned_strings": ["No No"], "dry_multiplier": 1, "max_tokens": 30}
    text = Driver(subject.loader, cache_megabytes=0).text(TEXT[:40], **fields)
    assert re.fullmatch(fields["regex"], text) and "no no" not in text


@pytest.mark.parametrize("subject", [name for name, kind in KINDS.items() if not kind.can_rollback], indirect=True)
def test_a_chat_on_a_recurrent_model_reads_only_what_is_new(subject):
    """Each reply is regenerated, and comes back without the prompt's last tokens or without its own."""
    driver, history, seen = Driver(subject.loader, cache_megabytes=0), [], []
    for turn in range(10):
        prompt = history + subject.tokens[turn : turn + 20]
        for _ in range(2):
            result = driver.run(prompt, do_sample=False, max_tokens=24)
            assert result.last.cached_tokens >= common_length(prompt, seen) - 48
            seen = prompt + result.tokens
        history = seen[:-3] if turn % 2 else prompt[:-4] + result.tokens[-10:]
    assert len(prompt) > 300
    assert_greedy(subject, prompt, result.tokens)
