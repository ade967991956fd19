"""The API as apps use it: the official client, and a real model at int8."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel, Field

from tests.support.servers import MODEL, ROOT

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_models(real):
    assert [Model.model_validate(model.to_dict()).id for model in real.client.models.list()] == [MODEL]
    assert "int8" in real.http.get("/v1/internal/model/info").json()["loader"]
    assert MODEL in real.http.get("/v1/internal/model/list").json()["model_names"]


def test_chat_whole_and_streamed(real):
    options = {"model": "gpt-4", "messages": QUESTION, "temperature": 0, "max_completion_tokens": 30, "logprobs": True}
    whole = ChatCompletion.model_validate(real.client.chat.completions.create(**options).to_dict())
    stream = real.client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    *chunks, last = [ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in stream]
    assert "Paris" in whole.choices[0].message.content == "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1
    turn = [*QUESTION, whole.choices[0].message, {"role": "user", "content": "And of Spain?"}]
    usage = real.client.chat.completions.create(**options | {"messages": turn}).usage
    assert usage.prompt_tokens_details.cached_tokens >= whole.usage.total_tokens - 1


def test_a_seed_gives_one_text_whatever_else_runs(real):
    def write(seed, **fields):
        return real.text(
            "Orla climbed the stairs of the lighthouse", preset="Creative", seed=seed, max_tokens=24, **fields
        )

    alone = [write(seed, speculate="off") for seed in range(6)]
    methods = ["auto", "jacobi", "gs-jacobi", "hybrid", "lookup", "off"]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda seed: write(seed, speculate=methods[seed]), range(6))) == alone
    assert len(set(alone)) == 6


def test_copying_is_drafted(real):
    line = "The tide comes in twice a day, and the boats go out with it.\n"
    details = real.complete(line * 3, temperature=0, max_tokens=48)["usage"]["completion_tokens_details"]
    assert details["drafted_tokens"] >= details["accepted_tokens"] > 10


def test_sillytavern(real):
    body = json.loads((ROOT / "tests/cases/sillytavern-request.json").read_text())
    reply = Completion.model_validate(real.complete(**body | {"seed": 1}))
    assert reply.choices[0].text.strip() and "Traveller:" not in reply.choices[0].text
    assert {entry["setting"] for entry in reply.ignored_settings} == {"api_type", "api_server", "legacy_api", "num_ctx"}
    [token] = real.complete(
        **body | {"prompt": body["prompt"] + ' "The tide is coming', "trace": True, "max_tokens": 1}
    )["choices"][0]["trace"]
    dry = next(stage for stage in token["stages"] if stage["stage"] == "dry")
    assert dry["lowered"][0]["token"] == " in" and dry["repeats"][0]["passage"] == " tide is coming"
    encoded = real.http.post("/v1/internal/encode", json={"text": "Mind the step."}).json()
    assert (
        encoded["length"]
        == real.http.post("/v1/internal/token-count", json={"text": "Mind the step."}).json()["length"]
    )
    assert real.http.post("/v1/internal/decode", json=encoded).json() == {"text": "Mind the step."}


class Place(BaseModel):
    kind: Literal["city", "river"]
    name: str = Field(max_length=20)


def test_structured_output(real):
    options = {"model": "", "messages": QUESTION, "seed": 1, "max_tokens": 200}
    assert isinstance(
        real.client.chat.completions.parse(**options, response_format=Place).choices[0].message.parsed, Place
    )
    anything = real.client.chat.completions.create(
        **options, response_format={"type": "json_object"}, logit_bias={"109": 12}
    )
    assert isinstance(json.loads(anything.choices[0].message.content), dict)
    assert real.text("Is the sea wet? ", grammar_string='root ::= ("yes" | "no") "!"', min_tokens=50) in ("yes!", "no!")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "visit"}}])
def test_a_forced_tool_call_has_valid_arguments(real, choice):
    parameters = {
        "type": "object",
        "properties": {"place": {"$ref": "#/$defs/Place"}},
        "required": ["place"],
        "additionalProperties": False,
    }
    parameters["$defs"] = {"Place": Place.model_json_schema() | {"additionalProperties": False}}
    tools = [{"type": "function", "function": {"name": "visit", "parameters": parameters}}]
    with real.client.chat.completions.stream(
        model="", messages=QUESTION, tools=tools, tool_choice=choice, seed=2
    ) as stream:
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    assert call.function.name == "visit"
    jsonschema.validate(json.loads(call.function.arguments), parameters)


def test_steering(real):
    greedy = {"temperature": 0, "max_tokens": 12}
    assert "Paris" in real.text("The capital of France is", **greedy)
    phrases = ["PARIS", *(f"unused phrase {number}" for number in range(2000))]
    assert "paris" not in real.text("The capital of France is", banned_strings=phrases, **greedy).lower()
    assert real.text("The capital of France is Par", token_healing=True, **greedy).startswith("is")
    guided = real.text(
        "The capital of France is", guidance_scale=3, negative_prompt="The capital of Spain is", **greedy
    )
    assert guided != real.text("The capital of France is", **greedy)
    begun = [*QUESTION, {"role": "assistant", "content": "It is the city of"}]
    assert (
        real.client.chat.completions.create(model="", messages=begun, **greedy)
        .choices[0]
        .message.content.startswith(" Paris")
    )


def test_echo_scores_the_prompt_as_generating_would(real):
    written = real.complete("One, two,", temperature=0, max_tokens=4, logprobs=0)["choices"][0]
    scored = real.complete("One, two," + written["text"], echo=True, max_tokens=0, logprobs=1)["choices"][0]
    assert scored["logprobs"]["token_logprobs"][-4:] == written["logprobs"]["token_logprobs"]
    assert "".join(scored["logprobs"]["tokens"]) == scored["text"]
    assert math.exp(scored["logprobs"]["token_logprobs"][-1]) > 0.1


def test_shipped_extensions(real):
    text = real.text(
        "Once upon a time", avoid_letter="e", max_tokens=20, min_tokens=20, sampler_priority=["avoid_letter"], seed=1
    )
    assert len(text) > 20 and "e" not in text.lower()
    assert real.text("one two", shout=True, echo=True, max_tokens=5, seed=1).isupper()
    assert real.http.get("/extensions/example/hello").json() == {"hello": "world"}
    texts = [f"{name} felt a shiver down her spine. It was in the end." for name in ("Ann", "Bea", "Cat")]
    found = real.http.post("/extensions/cliche_finder/find", json={"texts": texts}).json()
    assert found == [{"phrase": "felt a shiver down her spine", "uses": 3}]


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/apps.md"])
def test_the_examples_in_the_docs_run(real, page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    exec("\n".join(examples).replace("http://127.0.0.1:7860", real.url), {})


def test_a_call_that_the_model_opens_by_itself_is_valid(real):
    city = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": city}}]
    opening = real.http.post("/v1/internal/encode", json={"text": "<tool_call>"}).json()["tokens"]
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    position = {"messages": messages, "tools": tools, "reply_tokens": opening}
    model, grammar, *_ = real.http.post("/v1/internal/what-if", json=position).json()["stages"]
    assert grammar["stage"] == "tool_calls" and grammar["remaining"] < 500 < model["remaining"]
