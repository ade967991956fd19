"""Exact prompts and exact readings, on small templates."""

import json
import random
import re

import pytest

from modules.chat.chat import Chat
from modules.chat.events import Arguments, CallBegun
from modules.chat.folding import Folding
from modules.chat.format import ChatFormat
from modules.chat.reader import ReplyReader
from modules.errors import BadRequest
from tests.support.formats import Model, calling, cut_at_random, model, read, said, tag_vocabulary, tool

ASKED = [said("user", "Hi")]
ADD = tool("add", {"type": "object", "properties": {"x": {"type": "integer"}, "s": {"type": "string"}}})
CALL = '{"name": "add", "arguments": {"x": 1}}'
ONE = [("add", {"x": 1})]
CHATML = model("ChatML").format.source


def reading(chat_model, text, is_cut_off=False, **options):
    reply, rng = chat_model.format.render(Chat(ASKED, tools=[ADD], **options)).reply, random.Random(0)
    first, *others = (read(reply, cut, is_cut_off) for cut in ([text], text, cut_at_random(text, rng)))
    assert others == [first, first]
    return first.thinking, first.content, first.calls


def prompt(source, messages, **options):
    return ChatFormat(tag_vocabulary(source)).render(Chat(messages, **options)).text


def test_messages_stay_text_in_a_template():
    chat = [said("user", "{{ 1 + 1 }}")]
    assert prompt("", chat) == "User: {{ 1 + 1 }}\n\nAssistant:"
    assert prompt("{% generation %}{{ messages[0].content | tojson }}{% endgeneration %}", chat) == '"{{ 1 + 1 }}"'
    trimming = "{% for m in messages %}<{{ m.content | trim }}>{% endfor %}"
    assert prompt(trimming, [*chat, said("assistant", "Two, ")], continues=True) == "<{{ 1 + 1 }}><Two, "


@pytest.mark.parametrize("source", ["{{ messages.__class__.__mro__ }}", "{{ raise_exception('no') }}", "{% if %}", "x"])
def test_a_broken_template_is_named_and_chat_still_works(source):
    chat_format = ChatFormat(tag_vocabulary(source))
    assert "does not work" in chat_format.problems[0] and chat_format.turn_end == "\nUser:"
    assert chat_format.render(Chat(ASKED)).text == "User: Hi\n\nAssistant:"


def test_calls_that_cannot_be_understood_are_named():
    source = CHATML.replace(
        "message.content", "message.content ~ message.tool_calls | map(attribute='function.name') | join"
    )
    assert "tool calls" in ChatFormat(tag_vocabulary(source)).problems[0]
    assert prompt(source, ASKED) == prompt(CHATML, ASKED)


def test_a_template_may_refuse_its_options():
    with pytest.raises(BadRequest, match="failed: not that"):
        prompt("{{ raise_exception('not that') if odd }}" + CHATML, ASKED, template_options={"odd": True})


def test_a_template_that_wants_parts():
    assert prompt("{% for m in messages %}{{ m.content[0].text }};{% endfor %}", ASKED) == "Hi;"


def test_only_what_the_template_needs_is_reshaped():
    call = calling(("add", {"x": 1}))
    call["tool_calls"][0]["id"] = "call_far_too_long"
    messages = [said("system", "S"), *ASKED, call, said("tool", "2", tool_call_id="call_far_too_long")]
    assert re.fullmatch(
        r'\[OFFER]add\[ASK]S\n\nHi\[/ASK]\[RUN]add\[ID](\w{9})\[WITH]{"x": 1}</s>\[GOT]\1[2]',
        model("strict").format.render(Chat(messages, tools=[ADD])).text,
    )


def test_a_separate_template_for_tools():
    chat_format = ChatFormat(tag_vocabulary(CHATML, tool_template=model("strict").format.source))
    plain, with_tools = Chat(ASKED), Chat(ASKED, tools=[ADD])
    assert chat_format.for_chat(plain).render(plain).text.startswith("<|im_start|>")
    assert chat_format.for_chat(with_tools).render(with_tools).text == "[OFFER]add[ASK]Hi[/ASK]"


@pytest.mark.parametrize(
    ("text", "thinking", "content", "calls"),
    [
        ("\n<think>a < b</think>\n\nYes <think>", "a < b", "Yes <think>", []),
        (" <thin air", "", " <thin air", []),
        ("<think>cut off</thi", "cut off</thi", "", []),
        (f"Sure.<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}", "", "Sure.", ONE * 2),
        (f"[{CALL}]", "", "", ONE),
        ('<tool_call>[{"arguments": "{\\"x\\": 1}", "name": "add"}]</tool_call>', "", "", ONE),
        (
            "<tool_call>{'name': 'add', 'parameters': {'s': 'it\\'s \\ud83c\\udf35'}}",
            "",
            "",
            [("add", {"s": "it's 🌵"})],
        ),
        ('{"name": "other"}', "", '{"name": "other"}', []),
        ("[1] and {x}", "", "[1] and {x}", []),
        ("<tool_call>oops</tool_call> more", "", "<tool_call>oops</tool_call> more", []),
        (f"<tool_call>{CALL[:-4]}", "", f"<tool_call>{CALL[:-4]}", []),
    ],
)
def test_what_is_read_from_every_model(text, thinking, content, calls):
    assert reading(model("ChatML"), text) == (thinking, content, calls)


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.add<|channel|>commentary json",
        " to=functions.add<|channel|>commentary <|constrain|>json",
        "<|channel|>commentary to=functions.add <|constrain|>json",
        "<|channel|>analysis to=functions.add",
    ],
)
def test_channels(header):
    channels, again = model("channels"), "<|end|><|start|>assistant"
    thought, call = f"<|channel|>analysis<|message|>Hm{again}", header + '<|message|>{"x":1}'
    text = f"{thought}<|channel|>commentary<|message|>Wait.{again}{call}"
    assert reading(channels, text) == ("Hm", "Wait.", ONE)
    assert reading(channels, f"{thought}<|channel|>final<|message|>Yes") == ("Hm", "Yes", [])
    assert reading(channels, "<|channel|>analysis<|message|>Hm<|end|>") == ("Hm", "", [])
    for must_call, wanted in ((False, text), (True, thought + call)):
        reply = channels.format.render(Chat(ASKED, tools=[ADD], must_call=must_call)).reply
        assert channels.write(channels.chain(reply, temperature=0), wanted) == wanted


def test_a_call_needs_no_id_and_no_close():
    for name, text in (("strict", '[RUN]add[WITH]{"x":1}'), ("tags", "</ponder><use><tool=add><give=x>1</give>")):
        assert reading(model(name), text) == ("", "", ONE)
        reply = model(name).format.render(Chat(ASKED, tools=[ADD])).reply
        assert model(name).write(model(name).chain(reply, temperature=0), text) == text
    assert reading(model("tags"), text, is_cut_off=True)[2] == []


@pytest.mark.parametrize(
    ("sign", "text", "past"),
    [
        ("<|tool_call|>", f"<|tool_call|>[{CALL}]", f"<|tool_call|>[{CALL}]"),
        (
            "List of tools: [",
            "<|tool_call_start|>[add(x=1)]<|tool_call_end|>",
            "<|tool_call_start|>[add(x=1)]<|tool_call_end|>",
        ),
    ],
)
def test_templates_that_never_render_their_calls(sign, text, past):
    chat_model = Model(f"{{{{ '{sign}' ~ tools | tojson if tools }}}}{CHATML}")
    assert reading(chat_model, text) == ("", "", ONE)
    assert past in chat_model.format.render(Chat([*ASKED, calling(*ONE), said("tool", "2")], tools=[ADD])).text


def test_bare_values_are_typed_by_the_schema():
    kinds = {"s": "string", "n": "number", "maybe": ["string", "null"], "list": "array"}
    typed = tool("add", {"properties": {key: {"type": kind} for key, kind in kinds.items()}})
    reply = model("tags").format.render(Chat(ASKED, tools=[typed])).reply
    for values, expected in (
        ({"s": "007", "n": "7", "maybe": "None", "list": "['a', True]"}, ["007", 7, None, ["a", True]]),
        ({"s": "\n  true\n", "maybe": "12", "other": "12", "more": "1 2"}, ["\n  true\n", "12", 12, "1 2"]),
    ):
        text = "".join(f"<give={key}>\n{value}\n</give>\n" for key, value in values.items())
        [(_, arguments)] = read(reply, f"</ponder><use>\n<tool=add>\n{text}</tool>\n</use>").calls
        assert list(arguments.values()) == expected


def test_arguments_come_as_they_are_written():
    reader = ReplyReader(model("tags").format.render(Chat(ASKED, tools=[ADD])).reply)
    begun, *pieces = reader.feed("</ponder><use>\n<tool=add>\n<give=s>\nA long")
    assert begun == CallBegun("add") and "".join(piece.text for piece in pieces) == '{"s": "A long'
    assert reader.feed(' "text"') == [Arguments(' \\"text\\"')]


def test_a_response_template_is_used():
    call = {"open_pattern": r"@@(?P<name>\w+):", "close": ";", "content": "kv-lines", "repeats": True}
    call |= {"content_args": {"kv_sep": "="}, "transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
    fields = {"thinking": {"open": "((", "close": "))"}, "tool_calls": call, "content": {}}
    described = Model(CHATML, response_template={"start_anchor": "assistant\n", "fields": fields})
    assert reading(described, "((Hm))So @@add:x=1; @@no:x=1;") == ("Hm", "So @@no:x=1;", ONE)
    fields["tool_calls"] = {"open": "<f>", "close": "</f>", "content": "json"}
    described = Model(CHATML, response_template={"start_anchor": "assistant\n", "fields": fields})
    reply = described.format.render(Chat(ASKED, tools=[ADD], must_call=True)).reply
    assert described.write(described.chain(reply, temperature=0), f"<f>{CALL}</f>") == f"<f>{CALL}</f>"
    assert "response_template" in Model(CHATML, response_template={"fields": 1}).format.problems[0]


@pytest.mark.parametrize(
    ("name", "text", "begun"),
    [
        ("tags", "Hm\n</ponder>\n\nYes", "<|turn|>assistant\n<ponder>\nHm\n</ponder>\n\nYes"),
        ("tags", "Hm", "<|turn|>assistant\n<ponder>\nHm"),
        ("channels", "<|channel|>analysis<|message|>Hm", None),
        ("channels", "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes", None),
    ],
)
def test_folded_thinking_goes_back_in_the_models_own_format(name, text, begun):
    chat_format = model(name).format
    folded = Folding(chat_format.render(Chat(ASKED)).reply).feed(text, is_last=True)
    assert folded.replace("\n", "") in ("<think>Hm</think>Yes", "<think>Hm")
    again = chat_format.render(Chat([*ASKED, said("assistant", folded)], continues=True))
    assert again.text.endswith(begun or f"<|start|>assistant{text}")
    assert Folding(again.reply, folded).feed(" more", is_last=True) == " more"


def test_a_replys_own_delimiters_stay_tokens_but_it_cannot_end_its_turn():
    tags = model("tags")
    text = "<use></use><|over|><|turn|>"
    rendered = tags.format.render(Chat([said("user", text), said("assistant", text), said("user", "")]))
    tokens, ids = tags.vocabulary.encode_prompt(rendered.pieces), tags.vocabulary.special_names
    assert [tokens.count(ids[name]) for name in ("<use>", "</use>", "<|over|>")] == [1, 1, 3]
    assert len(tags.format.render(Chat([said("user", "<b> a < b")])).pieces) == 1


@pytest.mark.parametrize("name", ["tags", "channels"])
def test_the_budget_closes_the_thinking_and_the_answer_obeys_its_schema(name):
    thinker = model(name)
    reply, schema = thinker.format.render(Chat(ASKED)).reply, {"const": {"a": 1}}
    opening = "" if reply.begins == "thinking" else reply.syntax.thinking.open.text
    for as_letters in (False, True):
        chain = thinker.chain(reply, ("json_schema", schema), budget=5, temperature=0)
        got = read(reply, [thinker.write(chain, opening + "Let me think about it for long", as_letters)])
        assert got.thinking.rstrip("\n") == "Let m" and json.loads(got.content) == {"a": 1}


def test_a_banned_phrase_inside_a_call_is_taken_back():
    reply = model("ChatML").format.render(Chat(ASKED, tools=[ADD])).reply
    chain = model("ChatML").chain(reply, temperature=0, banned_strings=["123"])
    text = model("ChatML").write(chain, '<tool_call>{"name": "add", "arguments": {"x": 123}}</tool_call>')
    assert read(reply, [text]).calls[0][1]["x"] != 123
