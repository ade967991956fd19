import json
import re
import time

import psutil
from playwright.sync_api import expect

from tests.support.cards import ORLA, SILLYTAVERN_CHAT, json_lines, pdf, png_card
from tests.support.scripted import script
from tests.support.servers import Server, wait_until

ENDLESS = script(" word", loop=True, delay=0.05)


def test_an_idle_server_seldom_wakes(site):
    process = psutil.Process(site.process.pid)
    before, started = process.num_ctx_switches().voluntary, time.monotonic()
    time.sleep(1)
    assert (process.num_ctx_switches().voluntary - before) / (time.monotonic() - started) < 200


def test_the_page_works_when_its_script_arrives_after_gradio_has_started(tab):
    held = []
    tab.page.route("**/ui/static/chart.js", lambda route: held.append(route))
    tab.page.reload(wait_until="commit")
    tab.box.wait_for()
    tab.page.wait_for_timeout(2000)
    [route] = held
    route.continue_()
    tab.wait_until_ready()
    tab.say(script("red"))
    expect(tab.bodies.last).to_have_text("red")


def test_a_real_model_chats_while_the_api_streams(new_tab, real):
    tab = new_tab(real)
    tab.open("Sampler")
    tab.choose("Preset", "Deterministic")
    expect(tab.field("do_sample")).not_to_be_checked()
    tab.open("Chat")
    events = real.events(prompt="Once upon a time", ignore_eos=True)
    next(events)
    tab.say("What is the capital of France?")
    expect(tab.bodies.last).to_contain_text("Paris")
    assert real.metric("running_requests") >= 1
    events.close()
    tab.press("Tokens")
    tab.press("Paris")
    expect(tab.page.locator("#chart .written").first).to_contain_text("Paris")
    tab.open("Notebook")
    tab.sheet.fill("The capital of Italy is")
    tab.press("Generate")
    expect(tab.page.locator("#backdrop")).to_contain_text("Rome")
    tab.press("Stop")
    expect(tab.sheet).to_have_value(re.compile("^The capital of Italy is Rome"))


def test_versions_continuing_editing_branching_and_deleting(tab):
    tab.say(script("red", " fox"))
    expect(tab.bodies.last).to_have_text("red fox")
    tab.field("Start the reply with").fill("Well: ")
    tab.press("Regenerate")
    expect(tab.bodies.last).to_have_text("Well: red fox")
    tab.field("Start the reply with").fill("")
    tab.press("Previous version")
    expect(tab.bodies.last).to_have_text("red fox")
    tab.press("Continue")
    expect(tab.bodies.last).to_have_text("red foxred fox")
    tab.press("Edit")
    tab.field("Edited message").fill("A *grey* fox")
    tab.press("Save edit")
    expect(tab.bodies.last.locator("em")).to_have_text("grey")
    tab.press("Write my turn")
    expect(tab.box).to_have_value("red fox")
    tab.wait_for_end()
    tab.say("second")
    expect(tab.bodies).to_have_count(4)
    tab.press("Branch", tab.page.locator(".message").nth(1))
    expect(tab.bodies).to_have_count(2)
    expect(tab.page.locator("#chat-list [aria-current]")).to_contain_text("(branch)")
    tab.press("Delete")
    tab.press("Delete message")
    expect(tab.bodies).to_have_count(1)


def test_output_is_formatted_and_never_run(tab):
    hostile = ["<img src=x onerror=document.title='run'>", "![](http://127.0.0.1:9/x.png)"]
    tab.say(
        "<b>mine</b>"
        + script(
            "<think>",
            "red",
            "</think>",
            "**bold**",
            " ",
            "$x^2$",
            *hostile,
            "\n",
            "```\n",
            "a",
            "\n",
            "```\n",
            delay=0.03,
        )
    )
    reply = tab.page.locator(".message").last
    expect(reply.locator("strong")).to_have_text("bold")
    expect(reply.locator("math msup")).to_be_visible()
    expect(reply).to_contain_text(hostile[0])
    expect(tab.page.locator("#transcript img, #transcript b, #chat-list b")).to_have_count(0)
    expect(reply.locator(".thinking div")).to_be_hidden()
    reply.get_by_text("Thinking").click()
    expect(reply.locator(".thinking div")).to_have_text("red")
    tab.press("Copy")
    assert tab.page.evaluate("navigator.clipboard.readText()") == "a\n" and tab.page.title() == "Tiller"


def test_a_reply_that_ends_while_thinking_shows_its_thinking(tab):
    tab.say(script("<think>", "red"))
    expect(tab.page.locator(".assistant .thinking div")).to_be_visible()


def test_two_tabs_a_reload_and_a_closed_tab(new_tab, site):
    first, second = new_tab(), new_tab()
    first.send("kept going " + ENDLESS)
    second.send(ENDLESS)
    expect(second.bodies.last).to_contain_text("word word")
    second.box.press("Escape")
    second.wait_for_end()
    first.reload()
    expect(first.page.locator(".message.writing")).to_contain_text("word word")
    first.page.close()
    assert site.metric("running_requests") == 1
    second.field("Search chats").fill("KEPT going")
    expect(second.page.locator("#chat-list li")).to_have_count(1)
    second.page.locator("#chat-list li button").click()
    expect(second.page.locator(".message.writing")).to_contain_text("word word")
    second.press("Stop")
    second.wait_for_end()


def test_a_killed_server_and_a_stale_tab_lose_nothing(new_tab, tmp_path):
    with Server(tmp_path, "--speculate", "off", page=True) as server:
        old = new_tab(server)
        old.say(script("a"))
        old.send(ENDLESS)
        expect(old.bodies.last).to_contain_text(" word" * 40)
        server.process.kill()
    with Server(tmp_path, page=True, port=server.port) as server:
        new = new_tab(server)
        new.page.locator("#chat-list li button").click()
        expect(new.bodies).to_have_count(4)
        expect(new.bodies.last).to_contain_text(" word" * 20)
        new.say(script("b"))
        old.box.fill(script("c"))
        old.press("Send")
        old.expect_notice("changed in another tab")
        expect(old.bodies).to_have_count(6)
        expect(old.box).to_have_value(script("c"))
        old.press("Send")
        expect(old.bodies.last).to_have_text("c")


def test_import_rename_export_and_undoable_delete(tab):
    good = json_lines(SILLYTAVERN_CHAT).replace("\n", "\r\n\r\n").encode("utf-16")
    tab.upload("Import", ("null.json", b"null"), ("harbour.jsonl", good), ("empty.json", b""))
    tab.expect_notice("null.json")
    tab.expect_notice("empty.json")
    expect(tab.bodies).to_have_text(["Any boats?", "Not tonight."])
    tab.press("Show prompt")
    expect(tab.page.locator("dialog pre")).to_contain_text("You are Orla, talking with Finn")
    tab.press("Close")
    tab.press("Rename")
    tab.field("Title").fill('../Bo"at é')
    tab.page.keyboard.press("Enter")
    expect(tab.page.locator("#chat-list [aria-current]")).to_have_text('../Bo"at é')
    while tab.page.get_by_label("Dismiss").count():
        tab.press("Dismiss")
    assert "**Finn**\n\nAny boats?" in tab.download("Export as Markdown")
    assert json.loads(tab.download("Export as JSON"))["messages"][1]["versions"] == [
        {"text": "No."},
        {"text": "Not tonight."},
    ]
    tab.press("Delete chat")
    expect(tab.bodies).to_have_count(0)
    tab.press("Undo delete")
    expect(tab.bodies).to_have_count(2)


def test_characters_persona_attachments_and_the_exact_prompt(tab):
    card = ORLA | {
        "data": ORLA["data"] | {"character_book": {"entries": [{"keys": ["lamp"], "content": "It burns whale oil."}]}}
    }
    tab.open("Chat", "System prompt and persona")
    tab.field("System prompt").fill("Be brief.")
    tab.field("Your name").fill("Finn")
    tab.field("Persona").fill("A sailor.")
    tab.open("Chat", "Characters")
    tab.upload("Import cards", ("orla.png", png_card(card)))
    expect(tab.field("Character's name")).to_have_value("Orla")
    tab.field("Description").fill("She helps {{user}}.")
    tab.press("Save character")
    wait_until(lambda: "She helps" in tab.download("Export card"))
    tab.press("Chat with character")
    expect(tab.bodies).to_have_text(["Mind the step."])
    tab.upload("Attach", ("tides.pdf", pdf("High tide at six")), ("note.md", "# Café".encode("utf-16")))
    expect(tab.page.locator("#attachments button")).to_have_count(2)
    tab.say("About the lamp " + script("a"))
    tab.press("Show prompt")
    for part in (
        "Be brief.",
        "It burns whale oil.",
        "She helps Finn.",
        "About Finn: A sailor.",
        "High tide at six",
        "# Café",
    ):
        expect(tab.page.locator("dialog pre")).to_contain_text(part)


def test_old_turns_are_marked_and_earlier_messages_can_be_shown(tab):
    turns = [[f"question {number} " * 5, "answer " * 5] for number in range(30)]
    tab.upload("Import", ("long.json", json.dumps({"internal": turns}).encode()))
    expect(tab.bodies).to_have_count(40)
    expect(tab.page.locator(".cut + .message")).to_contain_text("question 18")
    expect(tab.page.locator("#context")).to_contain_text("of 2,048 tokens")
    tab.press("Show earlier messages")
    expect(tab.bodies).to_have_count(60)


def test_streaming_costs_the_same_bytes_in_a_long_chat_and_redraws_no_other_message(tab, site):
    def stream(turns):
        tab.upload("Import", ("chat.json", json.dumps({"internal": [["hello", "there"]] * turns}).encode()))
        expect(tab.bodies).to_have_count(min(2 * turns, 40))
        with tab.page.expect_request("**/chat/follow") as followed:
            tab.send(script(*[" word", "\n", "\n"] * 34, delay=0.02))
        tab.bodies.first.evaluate("node => node.dataset.mark = 'mine'")
        expect(tab.page.locator(".message.writing p").nth(5)).to_be_visible()
        expect(tab.bodies.first).to_have_attribute("data-mark", "mine")
        tab.wait_for_end()
        return len(site.http.post("/ui/chat/follow", json=followed.value.post_data_json).content)

    assert stream(1) == stream(1000)
