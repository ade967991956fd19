from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.support.scripted import script
from modules.errors import LoadError
from modules.extensions.registry import Extensions
from tests.support.servers import Server, wait_until

FAULTY = """
from pydantic import BaseModel
from transformers import TopKLogitsWarper
from modules.extensions.interface import EndReply, Extension, Processor, Stage, TransformersProcessor

class Options(BaseModel):
    fail_in: str = ""
    fail_at: int = 1
    fail_with: str = "error"
    their_top_k: int = 0

class Fails(Processor):
    def __init__(self, settings, context):
        self.place, self.calls_left = settings.fail_in, settings.fail_at
        self.error = EndReply("enough") if settings.fail_with == "end" else ZeroDivisionError()
        self.call("build")
    def call(self, place):
        self.calls_left -= place == self.place
        if self.calls_left == 0:
            raise self.error
    def apply(self, candidates):
        self.call("apply")
    def accept(self, token):
        self.call("accept")
    def feed(self, text):
        self.call("feed")
        return None if self.place == "output" else ""
    def flush(self):
        return "held back"

def theirs(settings, context):
    return TransformersProcessor(TopKLogitsWarper(settings.their_top_k), context)

extension = Extension(
    settings=Options,
    stages=[
        Stage(name="fails", build=Fails),
        Stage(name="theirs", is_on=lambda s: s.their_top_k, build=theirs),
    ],
    change_input=lambda text, settings: 1 / 0 if settings.fail_in == "input" else text,
    change_output=lambda settings: Fails(settings, None) if settings.fail_in in ("output", "feed", "nothing") else None,
)
"""


def write(folder, name, source):
    path = folder / "extensions" / name / "script.py"
    path.parent.mkdir(parents=True)
    path.write_text(source)
    return path


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extended")
    write(folder, "faulty", FAULTY)
    (folder / "presets").mkdir()
    (folder / "presets/narrow.yaml").write_text("their_top_k: 1")
    with Server(folder, "--extensions", "faulty") as server:
        yield server


@pytest.mark.parametrize("place", ["input", "build", "apply", "accept", "output"])
@pytest.mark.slow
def test_a_fault_is_named_and_fails_only_its_request(server, place):
    other = server.events(prompt=script(*"abcabc", delay=0.02))
    first = next(other)
    response = server.http.post("/v1/completions", json={"prompt": script("a"), "fail_in": place})
    assert response.status_code == 500 and "The extension faulty failed" in response.text
    assert "".join(event["choices"][0]["text"] for event in (first, *other)) == "abcabc"


@pytest.mark.parametrize(
    ("place", "error", "status"),
    [("accept", "error", 500), ("accept", "end", 200), ("apply", "error", 500), ("feed", "end", 500)],
)
@pytest.mark.parametrize("call", [7, 8])
@pytest.mark.slow
def test_a_fault_amid_accepted_drafts_spares_the_other_streams(server, place, error, status, call):
    body = {"prompt": script(*"abc", loop=True, delay=0.02), "max_tokens": 30, "speculate": "lookup", "logprobs": 2}
    fault = {"fail_in": place, "fail_at": call, "fail_with": error}
    with ThreadPoolExecutor() as pool:
        faulty = pool.submit(server.http.post, "/v1/completions", json=body | fault, timeout=10)
        wait_until(lambda: server.metric("running_requests") or faulty.done())  # the faulty one leads each step
        other = server.text(**body | {"speculate": "off"})
    assert other == "abc" * 10 and faulty.result().status_code == status
    if status == 200:
        choice = faulty.result().json()["choices"][0]
        assert len(choice["text"]) == call and choice["logprobs"]["token_logprobs"] == [0] * call


def test_a_filter_may_hold_text_until_the_end(server):
    assert server.text(script("a", "b"), fail_in="nothing") == "held back"


def test_a_transformers_processor_is_a_stage_like_any_other(server):
    prompt = script(rows=[{"a": 0.51, "b": 0.49}] * 20)
    choice = server.complete(prompt, preset="narrow", top_k=2, sampler_priority=["top_k", "theirs"], trace=True)[
        "choices"
    ][0]
    assert choice["text"] == "a" * 20
    assert [(stage["stage"], stage["remaining"]) for stage in choice["trace"][0]["stages"]][:3] == [
        ("model", 2),
        ("top_k", 2),
        ("theirs", 1),
    ]
    assert "their_top_k" in server.http.get("/openapi.json").text


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def broken(", "SyntaxError"),
        ("x = 1", "must assign"),
        ("class S(BaseModel):\n Loud: int = 1\nextension = Extension(settings=S)", "lower-case name"),
        ("extension = Extension(stages=[Stage(name='x', build=None, after='nope')])", "must be one of"),
    ],
)
def test_a_broken_extension_is_explained(tmp_path, source, words):
    imports = "from pydantic import BaseModel\nfrom modules.extensions.interface import *\n"
    with pytest.raises(LoadError, match=words):
        Extensions([write(tmp_path, "bad", imports + source)])
