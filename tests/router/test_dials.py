"""Dials on a real model: what they do, the cache, traces and their files."""

import ctypes
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

from benchmarks.support.engines import Driver, last_logits
from benchmarks.support.models import write_tiny
from modules.engine.messages import Steering
from modules.errors import StorageError
from modules.loaders.opening import open_model
from modules.loaders.options import LoadOptions
from modules.sampling.records import Reporting
from modules.store.dials import Passages, SavedDials, control_vector_file, read_control_vector
from tests.support.pages import ask
from tests.support.servers import REAL, Server

MOOD = {"toward": "cheerful", "away_from": "gloomy"}
PROMPT = "The keeper climbed the stairs, lit the lamp and looked out. That evening she felt so"
DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}


def odds(server, *dials):
    """Of glad words against sad ones."""
    body = {"prompt": PROMPT, "dials": dials, "use_samplers": True, "top_logits": 1000}
    top = server.http.post("/v1/internal/logits", json=body).raise_for_status().json()
    glad, sad = (
        sum(top.get(f" {word}", 1e-9) for word in words.split()) for words in ("happy good glad", "sad lonely")
    )
    return glad / sad


def test_a_dial_turns_the_mood_and_replays(real):
    gloomy, plain, cheerful = (odds(real, MOOD | {"strength": strength}) for strength in (-1, 0, 1))
    assert 2 * gloomy < plain == odds(real) < cheerful / 2
    first = real.complete(PROMPT, dials=[MOOD | {"strength": 0.6}], max_tokens=12, seed=1)
    moved = real.complete(PROMPT, dials=[MOOD | {"strength": -1}], max_tokens=12, seed=1)
    assert moved["usage"]["prompt_tokens_details"]["cached_tokens"] == moved["usage"]["prompt_tokens"] - 1
    assert real.text(PROMPT, **first["settings"]) == first["choices"][0]["text"] != moved["choices"][0]["text"]
    assert first["ignored_settings"] == []


@pytest.mark.parametrize("guidance", [{}, {"guidance_scale": 1.5, "negative_prompt": "No"}])
def test_a_trace_has_the_model_first_and_then_the_dials(real, guidance):
    fields = {"dials": [MOOD], "max_tokens": 3, "seed": 2, **guidance}
    [choice] = real.complete(PROMPT, trace=True, **fields)["choices"]
    assert choice["text"] == real.text(PROMPT, **fields)
    position = {"prompt": PROMPT, "reply_tokens": [each["id"] for each in choice["trace"][:2]], **fields}
    steered, plain, again = (
        real.http.post("/v1/internal/what-if", json=position | more).json()
        for more in ({}, {"dials": []}, {"top_k": 3})
    )
    model, dials, *_ = stages = choice["trace"][2]["stages"]
    assert (model["stage"], dials["stage"]) == ("model", "dials") and model["top"] != dials["top"]
    assert steered["stages"] == stages and plain["stages"][0] == model and not again["used_model"]


def test_a_dial_from_passages_is_exported_and_imported(real):
    glad = "What a happy day! We laughed and sang.\n\nShe smiled, glad and full of joy."
    sad = "What a wretched day. We wept and mourned.\n\nShe sobbed, lonely and full of sorrow."
    ask(real, "dial/save", name="Joy", toward=glad, away_from=sad)
    assert odds(real, {"name": "joy"}) > 2 * odds(real)
    ask(real, "dial/import_file", real.http.get("/ui/dial/export", params={"name": "Joy"}).content, name="Copy.GGUF")
    assert odds(real, {"name": "Copy"}) == odds(real, {"name": "Joy"})
    ask(real, "dial/import_file", control_vector_file(np.ones((3, 8), np.float32), "other"), name="Other.gguf")
    refused = real.http.post("/v1/completions", json={"prompt": "a", "dials": [{"name": "Other"}]}).json()["error"]
    assert refused["param"] == "dials" and "3 layers of 8, and this one has 30 of 576" in refused["message"]


@pytest.mark.parametrize(
    "dials",
    [
        [{}],
        [MOOD | {"name": "a"}],
        [MOOD | {"strength": 11}],
        [MOOD] * 9,
        [{"towards": "a"}],
        "[",
        [{"name": "../x"}],
        5,
    ],
)
def test_a_wrong_dial_is_named(real, dials):
    response = real.http.post("/v1/completions", json={"prompt": "a", "dials": dials})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "dials")


def test_a_loader_that_cannot_steer_says_so(scripted):
    [ignored] = scripted.complete("a", dials=[MOOD], max_tokens=1)["ignored_settings"]
    assert (ignored["setting"], ignored["reason"]) == ("dials", "unsupported")


@pytest.mark.parametrize("changes", [{}, DYNAMIC_ROPE], ids=["fused", "slots"])
@pytest.mark.slow
def test_a_crowd_with_its_own_dials_mixes_nothing_up(tmp_path, changes):
    """Prompts share their starts, some go on with a steered reply, and the cache is too small for all."""
    folder = write_tiny(tmp_path, "llama", **changes)
    loader = open_model(LoadOptions(model=str(folder), device="cpu", ctx_size=192, quantize="none"))
    rng, story = random.Random(0), list(range(300, 400))
    vectors = [
        None,
        *(np.random.default_rng(n).normal(0, 1, loader.hidden_states_shape).astype(np.float32) for n in (0, 1)),
    ]
    crowd, work = Driver(loader, parallel=4, cache_megabytes=0), []
    for number in range(24):
        prompt, directions = story[: rng.choice([63, 64, 65, 100])], rng.choice(vectors)
        if number > 8 and rng.random() < 0.5:
            earlier = rng.choice(work[:8])
            prompt = earlier[0] + earlier[3].tokens
        options = {"steering": None if directions is None else Steering(directions)}
        options["reporting"] = Reporting(0, trace=rng.random() < 0.3)
        fields = {"max_tokens": 30, "seed": number % 2, "speculate": rng.choice(["off", "jacobi"])}
        work.append((prompt, options, fields, crowd.submit(prompt, options, **fields)))
        if number % 8 == 7:
            crowd.finish()
    for prompt, options, fields, result in work:
        alone = Driver(loader).run(prompt, options | {"reporting": Reporting(0)}, **fields | {"speculate": "off"})
        assert result.tokens == alone.tokens
        logprobs, expected = ([record.logprob for record in each.records] for each in (result, alone))
        assert logprobs == (pytest.approx(expected, abs=1e-3) if changes else expected)


def test_llama_cpp_adds_an_exported_vector_at_the_same_layers(tmp_path, as_gguf, llama_cpp):
    path = as_gguf(write_tiny(tmp_path, "llama", num_hidden_layers=3))
    ours, theirs = (open_model(LoadOptions(model=str(path), device="cpu", loader=each)) for each in ("auto", "gguf"))
    directions = np.random.default_rng(0).normal(0, 1, ours.hidden_states_shape).astype(np.float32) * np.float32(
        [[0], [1], [1]]
    )
    (file := tmp_path / "dial.gguf").write_bytes(control_vector_file(directions, "llama"))
    tensors = {each.name: each.data for each in gguf.GGUFReader(file).tensors}
    data, tokens = np.concatenate([tensors["direction.1"], tensors["direction.2"]]), [5, 6, 7]
    plain, driver = last_logits(ours, tokens, 1)[0], Driver(theirs)
    pointer = data.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    assert llama_cpp.llama_set_adapter_cvec(theirs._context.handle, pointer, len(data), 128, 1, 3) == 0
    expected = driver.run(tokens, {"logits_after": ()}, max_tokens=0).last.logits
    steering = Steering(read_control_vector(file), len(tokens))
    found = Driver(ours).run(tokens, {"logits_after": (), "steering": steering}, max_tokens=0).last.logits
    assert (found - expected).std() < 0.05 * expected.std() < 0.2 * (plain - expected).std()


@pytest.mark.slow
def test_a_dial_is_made_on_llama_cpp_and_each_request_keeps_its_own(tmp_path, gguf_file, llama_cpp):
    with Server(tmp_path, "--model", gguf_file, "--loader", "gguf", "--ctx-size", 1024, command=REAL) as server:
        strengths = (-1, 0, 1)
        gloomy, plain, cheerful = alone = [odds(server, MOOD | {"strength": strength}) for strength in strengths]
        assert 2 * gloomy < plain < cheerful / 2
        beside = server.events(prompt=PROMPT, dials=[MOOD | {"strength": 2}], max_tokens=900, ban_eos_token=True)
        next(beside)
        with ThreadPoolExecutor(3) as pool:
            together = list(pool.map(lambda strength: odds(server, MOOD | {"strength": strength}), strengths))
        beside.close()
        assert together == pytest.approx(alone, rel=0.25)


def test_files_of_dials(tmp_path):
    saved, passages = SavedDials(tmp_path), Passages(toward=("é",), away_from=("b",))
    theirs = "\ufeff" + json.dumps({"Toward": ["é"], "AWAY_FROM": [" b "], "tiller_dial": "1"}, indent=1)
    assert saved.import_file(theirs.replace("\n", "\r\n").encode("utf-16"), "A.json") == ("A", [])
    assert saved.save("a", passages) == "a 2" and saved.read("a") == saved.read("A 2") == passages
    good = control_vector_file(np.ones((3, 8), np.float32), "m")
    damaged = {"cut.gguf": good[:-40], "empty.gguf": b"", "new.json": b'{"tiller_dial": 2}', "list.json": b"[]"}
    damaged["nan.gguf"] = control_vector_file(np.full((3, 8), np.nan, np.float32), "m")
    for name, data in damaged.items():
        with pytest.raises(StorageError, match=re.escape(name)):
            saved.import_file(data, name)
    assert saved.names() == ["A", "a 2"]
