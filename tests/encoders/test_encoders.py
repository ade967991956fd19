"""Embeddings and reranking, against sentence-transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

from benchmarks.support.scripted import script
from benchmarks.workloads import prose
from modules.encoders.calls import DEFAULT_EMBEDDER, DEFAULT_RERANKER
from modules.encoders.job import Job
from modules.encoders.model import Embedder
from modules.hub.locating import local_models, locate
from modules.loaders.options import LoadOptions

pytestmark = pytest.mark.slow

TEXTS = ["", "Ünïcode 🌵 and [SEP] stay text.", *(prose()[400 * n :][: 20 + 7 * n] for n in range(70))]


def cosines(ours, theirs):
    ours = np.array(ours)
    return (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)


def test_embeddings_as_floats_in_base64_and_shortened(scripted):
    reference = SentenceTransformer(str(locate(DEFAULT_EMBEDDER)), device="cpu")
    expected = reference.encode(TEXTS)
    for options in ({}, {"encoding_format": "float"}, {"dimensions": 100}):
        reply = scripted.client.embeddings.create(model="any", input=TEXTS, **options)
        vectors = [each.embedding for each in reply.data]
        assert cosines(vectors, expected[:, : options.get("dimensions")]).min() > 0.99999
        assert np.allclose(np.linalg.norm(vectors, axis=1), 1)
    tokens = reference.tokenizer(TEXTS)["input_ids"]
    assert reply.usage.prompt_tokens == sum(map(len, tokens)) and reply.model == DEFAULT_EMBEDDER
    for one in (TEXTS[20], tokens[20]):
        [only] = scripted.client.embeddings.create(model="", input=one).data
        assert cosines([only.embedding], expected[20:21]) > 0.999
    long = scripted.client.embeddings.create(model="", input=prose(), extra_body={"truncate": True}).data[0].embedding
    assert cosines([long], reference.encode([prose()[:5000]])) > 0.99999


@pytest.mark.parametrize("mode", ["cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", "mean"])
def test_a_models_own_pooling_layers_and_prompt(tmp_path, mode):
    parts = [Transformer(str(locate(DEFAULT_EMBEDDER))), Pooling(384, mode, include_prompt=mode != "mean")]
    parts += [Dense(384, 32), Normalize()] if mode == "max" else []
    prompts = {"prompts": {"passage": "A passage: "}, "default_prompt_name": "passage"} if "mean" in mode else {}
    reference = SentenceTransformer(modules=parts, device="cpu", **prompts)
    reference.save(str(tmp_path / "model"), create_model_card=False)
    model, texts = Embedder(tmp_path / "model", LoadOptions()), TEXTS[12:6:-1]
    tokens = sorted(zip(model.tokenise(Job("input", texts)), texts, strict=True), key=lambda t: -len(t[0]["input_ids"]))
    vectors = model.run([each for each, _ in tokens], None)
    assert np.allclose(vectors, reference.encode([text for _, text in tokens]), atol=1e-4)
    assert local_models(tmp_path) == []


def test_reranking(scripted):
    query = "What does an assert statement do?"
    expected = CrossEncoder(str(locate(DEFAULT_RERANKER)), device="cpu").predict([(query, text) for text in TEXTS])
    results = scripted.http.post("/v1/rerank", json={"query": query, "documents": TEXTS}).json()["results"]
    assert [each["index"] for each in results] == np.argsort(-expected).tolist()
    assert np.allclose([each["relevance_score"] for each in results], np.sort(expected)[::-1], atol=1e-3)
    body = {"query": query, "documents": [{"text": text} for text in TEXTS], "top_n": 1, "return_documents": True}
    [best] = scripted.http.post("/v1/rerank", json=body).json()["results"]
    assert best["document"]["text"] == TEXTS[expected.argmax()]


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        ("embeddings", {"input": ["a", "word " * 300]}, "input.1", "302 tokens, and this model takes 256"),
        ("embeddings", {"input": "a" * 10**7}, "input.0", "takes 256"),
        ("embeddings", {"input": ["a"] * 2049}, "input", "2048"),
        ("embeddings", {"input": ["a " * 200] * 2000}, "input", "300000 tokens"),
        ("embeddings", {"input": []}, "input", "at least 1"),
        ("embeddings", {"input": [99_000]}, "input.0", "send text"),
        ("embeddings", {"input": "a", "dimensions": 385}, "dimensions", "384"),
        ("rerank", {"query": "a " * 300, "documents": ["b", "c " * 300]}, "documents.1", "with the query"),
        ("embeddings", {"model": "text-embedding-ada-002", "input": [[791, 9581]]}, "input", "send text"),
        ("rerank", {"documents": ["b"]}, "query", "required"),
    ],
    ids=lambda value: json.dumps(value)[:30],
)
def test_what_is_refused_is_named_with_its_limit(scripted, path, body, param, words):
    response = scripted.http.post(f"/v1/{path}", json=body)
    assert response.status_code == 400 and response.json()["error"]["param"] == param and words in response.text


def test_a_long_job_holds_up_neither_a_reply_nor_a_short_job(scripted):
    scripted.client.embeddings.create(model="", input="a")
    with ThreadPoolExecutor(1) as thread:
        long = thread.submit(scripted.client.embeddings.create, model="", input=["word " * 100] * 700)
        assert scripted.text(script(*"abcabc", delay=0.1), speculate="off") == "abcabc"
        scripted.client.embeddings.create(model="", input="a")
        assert not long.done() and len(long.result().data) == 700
