"""No schema, grammar or pattern can end the server."""

import os
import time

import pytest

from benchmarks.support.scripted import script
from modules.router.sandbox import Sandbox, SandboxFailed
from tests.support.servers import Server, wait_until


def chain_of_refs(length):
    links = {
        f"d{n}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}, "required": ["a"]}
        for n in range(length)
    }
    return {"$defs": links | {f"d{length}": {"type": "integer"}}, "$ref": "#/$defs/d0"}


def chain_of_terminals(length):
    links = "".join(f'R{n}: "a" R{n + 1}?\n' for n in range(length))
    return f'%llguidance {{}}\nstart: R0\n{links}R{length}: "b"'


# Terse, or the prompt that lists the tool would be refused first, for its length.
ARRAYS = {f"{n}": {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(2500)} | {"2500": {}}
DEEP = {"$defs": ARRAYS, "type": "object", "properties": {"a": {"$ref": "#/$defs/0"}}}
TOOL = {"type": "function", "function": {"name": "deep", "parameters": DEEP}}
CRASHING = [
    ("/v1/completions", "json_schema", {"prompt": "x", "json_schema": chain_of_refs(1500)}),
    ("/v1/completions", "grammar_string", {"prompt": "x", "grammar_string": chain_of_terminals(60_000)}),
    ("/v1/internal/what-if", "json_schema", {"prompt": "x", "json_schema": chain_of_refs(5000)}),
    (
        "/v1/chat/completions",
        "tools",
        {"messages": [{"role": "user", "content": "x"}], "tools": [TOOL], "tool_choice": "required"},
    ),
]


@pytest.mark.parametrize(("path", "field", "body"), CRASHING, ids=[f"{path} {field}" for path, field, _ in CRASHING])
def test_a_grammar_that_crashes_its_compiler_gets_a_400(scripted, path, field, body):
    other = scripted.events(prompt=script(*"abcabc", delay=0.02))
    first = next(other)
    response = scripted.http.post(path, json=body)
    assert response.status_code == 400 and response.json()["error"]["param"] == field and "too deeply" in response.text
    assert "".join(event["choices"][0]["text"] for event in (first, *other)) == "abcabc"
    assert scripted.text("x", regex="ab") == "ab"


def test_the_deepest_schema_that_passes_runs_in_the_worker_and_in_what_if(tmp_path):
    with Server(tmp_path) as server:
        worker, passes, fails = server.worker, 100, 5000
        while fails - passes > 10:
            middle = (passes + fails) // 2
            body = {"prompt": "x", "json_schema": chain_of_refs(middle), "max_tokens": 1}
            status = server.http.post("/v1/completions", json=body).status_code
            assert status in (200, 400) and server.http.post("/v1/internal/what-if", json=body).status_code == status
            passes, fails = (middle, fails) if status == 200 else (passes, middle)
        assert passes > 500 and server.worker == worker
        assert server.text("x", regex="ab") == "ab" and len(server.children) == 2
        server.http.post("/v1/internal/model/unload")
        wait_until(lambda: not server.children)


def misbehave(how):
    hoard = []
    while how == "spin":
        pass
    while how == "hoard":
        hoard.append(b"x" * 10**7)
        time.sleep(0.01)
    return os.abort() if how == "abort" else 1 / how


@pytest.mark.parametrize(("how", "words"), [("spin", "1 seconds"), ("hoard", "400 MB"), ("abort", "crashed")])
def test_a_runaway_costs_only_its_call(how, words):
    sandbox = Sandbox(misbehave, cpu_seconds=1 if how == "spin" else 60, megabytes=400)
    with pytest.raises(SandboxFailed, match=words):
        sandbox(how)
    with pytest.raises(ZeroDivisionError):
        sandbox(0)
    assert sandbox(4) == 0.25
