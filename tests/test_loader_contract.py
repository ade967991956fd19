"""What every loader must do, each against transformers' plain forward pass in 32-bit floats."""

import dataclasses
import pickle
import re

import numpy as np
import pytest
import torch
import transformers

from modules.loaders.contract import Feed
from modules.loaders.exllama import ExllamaLoader
from modules.loaders.files import locate
from modules.loaders.opening import open_model
from modules.loaders.options import LoadOptions
from tests.support import exllama_stand_in
from tests.support.engines import Driver
from tests.support.models import write_tiny
from tests.support.servers import MODEL

TEXT = (
    "The keeper climbed the stairs every evening, lit the lamp and wrote the weather in a green book. In winter the "
    "boats stayed in the harbour, and she had time to mend the nets that the fishermen left at her door. One night a "
    "stranger knocked, soaked to the skin, and asked whether there would be another boat before the morning tide."
)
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


@dataclasses.dataclass
class Kind:
    model: str
    way: str
    quantize: str = "none"
    tolerance: float = 1e-3  # as a share of the logits' spread
    tiny: dict | None = None
    device: str = "cpu"


KINDS = {
    "exact": Kind(MODEL, "fused"),
    "int8": Kind(MODEL, "int8 on the CPU, the fused", "int8", 0.08),
    "gguf": Kind(MODEL, "llama.cpp", "auto", 0.08),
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
    "gemma2": Kind("gemma2", "packed", tiny=SLIDING | {"attn_logit_softcapping": 2.0}),
    "lfm2": Kind("lfm2", "one sequence", tiny={"layer_types": ["conv", "full_attention"]}),
    "exllama": Kind("llama", "ExLlamaV2", tiny={}),
    "cuda": Kind(MODEL, "half precision on cuda.*packed", "auto", 0.08, device="cuda"),
    "nf4": Kind("llama", "nf4", "nf4", 0.6, tiny={}),
    "cuda nf4": Kind(MODEL, "nf4 on cuda", "nf4", 0.6, device="cuda"),
}


@dataclasses.dataclass
class Subject:
    name: str
    kind: Kind
    loader: object
    reference: object
    tokens: list
    source: tuple

    def expected(self, tokens):
        inputs = torch.tensor([tokens])
        inputs = (
            {"input_ids": torch.tensor([self.source]), "decoder_input_ids": inputs}
            if self.source
            else {"input_ids": inputs}
        )
        with torch.inference_mode():
            return self.reference(**inputs, use_cache=False).logits[0].numpy()

    def feed(self, sequence, tokens, start, end, rows=None):
        return Feed(sequence, start, tokens[start:end], end - start if rows is None else rows, self.source)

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
    path = request.getfixturevalue("gguf_file") if name == "gguf" else folder
    options = LoadOptions(model=str(path), device=kind.device, quantize=kind.quantize, ctx_size=512)
    loader = ExllamaLoader(exllama_stand_in, folder, options) if name == "exllama" else open_model(options)
    auto = transformers.AutoModelForSeq2SeqLM if loader.info.decoder_start else transformers.AutoModelForCausalLM
    reference = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    tokens = loader.info.vocabulary.encode_prompt(TEXT)
    assert len(tokens) > 66  # more than a page of the cache
    return Subject(name, kind, loader, reference, tokens, tuple(tokens[-20:]) if loader.info.decoder_start else ())


def test_says_how_it_runs(subject):
    assert re.search(subject.kind.way, subject.loader.info.method)


def test_the_tokenizer_travels(subject):
    assert pickle.loads(pickle.dumps(subject.loader.info)).vocabulary.encode_prompt(TEXT) == subject.tokens


def test_uneven_batches_in_chunks(subject):
    loader, a, b = subject.loader, subject.tokens, subject.tokens[5:30]
    assert len(loader.forward([subject.feed(1000, a, 0, 30, rows=0)])) == 0
    logits = loader.forward([subject.feed(1001, b, 0, 20, rows=3), subject.feed(1000, a, 30, 66)])
    subject.assert_close(logits, np.concatenate([subject.expected(b)[17:20], subject.expected(a)[30:66]]))
    logits = loader.forward([subject.feed(1000, a, 66, 67), subject.feed(1001, b, 20, 21)])
    subject.assert_close(logits, np.stack([subject.expected(a)[66], subject.expected(b)[20]]))
    loader.release(1000)
    loader.release(1001)
    loader.release(1002)


def test_truncate_and_copy_tell_the_truth(subject):
    loader, a = subject.loader, subject.tokens
    fork, cut = a[:40] + a[3:9], a[:10] + a[20:25]
    loader.forward([subject.feed(2000, a, 0, 65, rows=0)])
    copied = loader.copy(2000, 2001, 40)
    assert copied == 40 if loader.can_rollback else copied <= 40
    subject.assert_close(loader.forward([subject.feed(2001, fork, copied, 46, rows=6)]), subject.expected(fork)[40:])
    subject.assert_close(loader.forward([subject.feed(2000, a, 65, 67)]), subject.expected(a)[65:67])
    kept = loader.truncate(2000, 10)
    assert kept == 10 if loader.can_rollback else kept <= 10
    subject.assert_close(loader.forward([subject.feed(2000, cut, kept, 15, rows=5)]), subject.expected(cut)[10:])
    loader.release(2000)
    loader.release(2001)


def test_the_loop_runs_on_it(subject):
    driver = Driver(subject.loader)
    prompts = ["translate English to German: The house is small.", TEXT[:150], "def fibonacci(n):"]
    greedy = [driver.submit(prompt, do_sample=False, max_tokens=10) for prompt in prompts]
    steered = driver.submit(
        TEXT[:40], regex="(yes|no)( yes| no){3}", banned_strings=["No No"], dry_multiplier=1, max_tokens=30
    )
    driver.finish()
    vocabulary = subject.loader.info.vocabulary
    text = b"".join(vocabulary.token_bytes[token] for token in steered.tokens).decode()
    assert re.fullmatch("(yes|no)( yes| no){3}", text) and "no no" not in text
    if subject.kind.tolerance <= 1e-3:
        for prompt, result in zip(prompts, greedy, strict=True):
            tokens = torch.tensor([vocabulary.encode_prompt(prompt)])
            expected = subject.reference.generate(tokens, do_sample=False, max_new_tokens=10, forced_eos_token_id=None)
            expected = [
                t
                for t in expected[0, 1 if subject.source else tokens.shape[1] :].tolist()
                if t not in vocabulary.end_tokens
            ]
            assert result.tokens == expected == driver.run(prompt, do_sample=False, max_tokens=10).tokens
    driver.engine.scheduler.cache.clear()
