"""--chat-template, the editor in the Model tab, and the page with other formats than `<think>`."""

import json
import re

import pytest
from playwright.sync_api import expect

from benchmarks.support.scripted import script
from modules.errors import BadRequest
from modules.template_choices import named_template
from tests.support.formats import TEMPLATES
from tests.support.servers import Server

SOURCE = "{% for m in messages %}\n({{ m.content }})\n{% endfor %}"


def prompt(server):
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    return server.http.post("/v1/internal/chat-prompt", json=body).json()["prompt"]


def test_ways_to_name_a_template(tmp_path):
    files = {
        "saved.jinja": "\ufeff" + SOURCE.replace("\n", "\r\n"),
        "tokenizer_config.JSON": json.dumps({"chat_template": SOURCE}),
        "webui.yaml": f"instruction_template: {json.dumps(SOURCE)}",
        "broken.jinja": "\n{% if %}",
        "other.json": "[]",
    }
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
    assert {named_template(str(tmp_path / name)) for name in list(files)[:3]} == {SOURCE}
    assert named_template("llama3") == named_template("Llama-3") != named_template("CHATML")
    for name, words in (("broken.jinja", "broken.jinja, line 2"), ("other.json", "no chat template"), ("x", "ChatML")):
        with pytest.raises(BadRequest, match=words):
            named_template(str(tmp_path / name))


@pytest.mark.slow
def test_the_flag_is_remembered_for_its_model(tmp_path):
    chosen, own = "### Instruction:\nHi\n\n### Response:\n", "<s>[user]Hi</s>[assistant]"
    for flags, expected in (
        (["--chat-template", "alpaca"], chosen),
        (["--model", "other"], own),
        ([], chosen),
        (["--chat-template", "auto"], own),
    ):
        with Server(tmp_path, *flags) as server:
            assert prompt(server) == expected


def test_the_editor_and_the_folding_of_another_format(new_tab, tmp_path):
    with Server(tmp_path, page=True) as server:
        tab = new_tab(server)
        tab.open("Model")
        tab.page.get_by_text("Chat template", exact=True).click()
        editor, preview = tab.field("Template"), tab.field("Prompt for a sample chat")
        expect(preview).to_have_value(re.compile(r"\[user\]When do we cross"))
        tab.field("Start from").select_option("ChatML")
        expect(preview).to_have_value(re.compile("im_start"))
        editor.fill("{% if %}")
        expect(preview).to_have_value(re.compile("does not work.*line 1"))
        tab.press("Use this template")
        expect(tab.page.get_by_text("Template: it does not work")).to_be_visible()
        assert prompt(server).startswith("<s>[user]")
        source = TEMPLATES["tags"].read_text(encoding="utf-8").replace("</ponder>", "HALT")
        editor.fill(source)
        tab.press("Use this template")
        expect(tab.page.locator("#template-in-use")).to_contain_text("Your template")
        tab.open("Chat")
        tab.say(script("red", "\n", "HA", "L", "T", "\n", "tea "))
        expect(tab.page.locator(".thinking div").last).to_have_text("red")
        expect(tab.bodies.last).to_have_text("tea")


def test_a_reply_says_so_when_the_template_does_not_work(tmp_path):
    (template := tmp_path / "broken.jinja").write_text("{{ raise_exception('No.') }}")
    with Server(tmp_path, "--chat-template", template) as server:
        reply = server.client.chat.completions.create(model="", messages=[{"role": "user", "content": script("a")}])
    assert reply.choices[0].message.content == "a" and "plain transcript" in reply.warnings[0]
