"""What must hold for every chat template."""

import dataclasses
import json
import random

import jsonschema
import numpy as np
import pytest

from modules.chat.chat import Chat
from tests.support.formats import END, TEMPLATES, calling, cut_at_random, model, read, said, tool

TRIP = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "description": "A code.", "minLength": 2, "maxLength": 12},
        "days": {"type": "integer", "minimum": 1, "maximum": 30},
        "by": {"enum": ["train", "boat"]},
        "direct": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string", "maxLength": 60}, {"type": "null"}]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
    },
    "required": ["code", "days"],
    "$defs": {
        "stop": {
            "type": "object",
            "properties": {"at": {"type": "string", "pattern": "^[A-Z][a-z]{2,8}$"}, "hours": {"type": "number"}},
            "required": ["at"],
        }
    },
}
TOOLS = [tool("plan_trip", TRIP, description="Plans."), tool("plan"), tool("web-search.v2", {"type": "object"})]
SCHEMAS = {each["function"]["name"]: each["function"].get("parameters", {"maxProperties": 0}) for each in TOOLS}
ARGUMENTS = {
    "note": 'Two\nlines, "quoted", <b> & \\n 🌵',
    "days": 7,
    "stops": [{"hours": 1.5, "at": "Oslo"}],
    "code": "007",
    "direct": True,
    "by": "boat",
}
CALLS = [("plan_trip", ARGUMENTS), ("plan", {}), ("web-search.v2", {"q": "a b", "n": [1, {"deep": False}]})]
QUESTION = [said("user", "Go.")]


def reply_format(name, **options):
    rendered = model(name).format.render(Chat(QUESTION, tools=TOOLS, **options))
    return dataclasses.replace(rendered.reply, begins="start")


def rendered_calls(name):
    """Each with the calls that it shows, as some templates take only one."""
    for calls in (CALLS[:1], CALLS[1:2], CALLS[2:], CALLS):
        text = model(name).written(calling(*calls))
        if calls[-1][0] in text:
            yield text, calls


RENDER_CALLS = [name for name, path in TEMPLATES.items() if "tool_calls" in path.read_text(encoding="utf-8")]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_is_understood(name):
    assert model(name).format.problems == []


@pytest.mark.parametrize("name", RENDER_CALLS)
def test_a_rendered_call_reads_back_however_it_is_cut(name):
    rng, cases = random.Random(name), list(rendered_calls(name))
    assert len(cases) >= 3
    for text, calls in cases:
        for pieces in ([text], list(text), *(cut_at_random(text, rng) for _ in range(5))):
            got = read(reply_format(name), pieces)
            assert (got.calls, got.content.strip(), got.thinking.strip()) == (calls, "", "")


@pytest.mark.parametrize("name", RENDER_CALLS)
@pytest.mark.parametrize("as_letters", [False, True])
def test_the_grammar_allows_what_the_template_writes(name, as_letters):
    for text, calls in rendered_calls(name):
        for must_call in (False, True)[: 1 + (len(calls) == 1)]:
            chain = model(name).chain(reply_format(name, must_call=must_call), temperature=0)
            assert model(name).write(chain, text, as_letters).strip() == text.strip()


def closing_noise(rng, vocabulary):
    """Random logits that lean to what ends a string or a call, so that a reply ends soon."""
    lean = np.array([3.5 * (len(data) > 1 or data in b"\"'}])") for data in vocabulary.token_bytes], np.float32)
    lean[list(b" \t\r\n")] = -3
    return lambda size: rng.normal(0, 1, size) + lean


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_model_that_writes_at_random_makes_one_valid_forced_call(name):
    reply, ended = dataclasses.replace(reply_format(name, must_call=True), begins="answer"), 0
    noise = closing_noise(np.random.default_rng(0), model(name).vocabulary)
    for seed in range(6):
        chain = model(name).chain(reply, seed=seed)
        text = model(name).write(chain, "", then=noise, most=600)
        if chain.ended:
            [(called, arguments)] = read(reply, [text]).calls
            jsonschema.validate(arguments, SCHEMAS[called])
            ended += 1
    assert ended >= 2


@pytest.mark.parametrize("name", RENDER_CALLS)
def test_a_call_that_has_opened_can_only_become_valid(name):
    reply, text = reply_format(name, one_call=True), model(name).written(calling(CALLS[0]))
    noise, ended = closing_noise(np.random.default_rng(0), model(name).vocabulary), 0
    for seed in range(6):
        chain = model(name).chain(reply, seed=seed)
        written = model(name).write(chain, text[: text.index("plan_trip") + 10], then=noise, most=800)
        if chain.ended:
            [(called, arguments)] = read(reply, [written]).calls
            jsonschema.validate(arguments, SCHEMAS[called])
            ended += 1
    assert ended >= 1


PAST = [
    said("user", "w1"),
    {**calling(("w2", {"k": "w3"}), ("w4", {"arguments": '{"cut": "w5'}), content="w6")},
    said("tool", "w7", tool_call_id="call00000"),
    said("tool", "w8", tool_call_id="call00001"),
]
LONG_IDS = json.loads(json.dumps(PAST).replace("call0000", "call_0123456789abcdef"))
AWKWARD = {
    "a system message": Chat([said("system", "w1"), said("user", "w2")]),
    "two system messages": Chat([said("system", "w1"), said("system", "w2"), said("user", "w3")]),
    "a late note": Chat([said("user", "w1"), said("assistant", "w2"), said("user", "w3"), said("system", "w4")]),
    "two user turns": Chat([said("user", "w1"), said("user", "w2")]),
    "the assistant opens": Chat([said("system", "w1"), said("assistant", "w2"), said("user", "w3")]),
    "only a system message": Chat([said("system", "w1")]),
    "a begun reply": Chat([said("system", "w1"), said("user", "w2"), said("assistant", "w3")], continues=True),
    "a begun question": Chat([said("user", "w1"), said("assistant", "w2"), said("user", "w3")], continues=True),
    "a tool with no description": Chat([said("user", "w1")], tools=[tool("w2"), tool("w3", TRIP)]),
    "past calls": Chat(LONG_IDS, tools=[tool("w2"), tool("w4")]),
    "past calls and no tools": Chat([*LONG_IDS, said("assistant", "w9"), said("user", "w10")]),
    "a call with no result": Chat([said("user", "w1"), calling(("w2", {})), said("user", "w3")]),
    "a result with no call": Chat([said("user", "w1"), said("tool", "w2")]),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_word_of_an_awkward_chat_is_in_the_prompt(name):
    for title, chat in AWKWARD.items():
        before = json.dumps(dataclasses.asdict(chat))
        prompt = model(name).format.render(chat).text
        assert [n for n in range(1, 11) if f"w{n}" in before and f"w{n}" not in prompt] == [], title
        assert not chat.continues or prompt.endswith("w3"), title
        assert "User: w" not in prompt and json.dumps(dataclasses.asdict(chat)) == before, title


@pytest.mark.parametrize("name", TEMPLATES)
def test_typed_special_tokens_are_text(name):
    vocabulary = model(name).vocabulary

    def special_ids(text, splits=True):
        messages = [said("system", text), said("user", text), calling(("f", {"k": text})), said("tool", text)]
        rendered = model(name).format.render(Chat(messages, tools=[tool("f", description=text)]), splits)
        assert text in rendered.text
        return [token for token in vocabulary.encode_prompt(rendered.pieces) if token >= END]

    typed = f"start{''.join(vocabulary.special_names)}end"
    assert special_ids(typed) == special_ids("x") != special_ids(typed, splits=False)


@pytest.mark.parametrize("name", RENDER_CALLS)
def test_a_tool_loop_keeps_the_models_own_format(name):
    call = calling(CALLS[0])
    call["tool_calls"][0]["id"] = "call_0123456789abcdef"
    messages = [said("system", "S"), *QUESTION, call, said("tool", "Done.", tool_call_id="call_0123456789abcdef")]
    prompt = model(name).format.render(Chat(messages, tools=TOOLS)).text
    after_question = prompt.rpartition("Go.")[2].partition("Done.")[0]
    assert '<tool_call>{"name"' not in after_question and "plan_trip" in after_question
    assert "<tool_response>" not in after_question or "<tool_response>" in model(name).format.source
