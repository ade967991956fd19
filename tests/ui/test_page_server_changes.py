"""The open page while the server stops, changes its key, or loads another model."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from benchmarks.support.scripted import script, write_folder
from tests.support.pages import ask
from tests.support.servers import ROOT, Server, wait_until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("changes")
    for name in ("first", "second"):
        write_folder(folder / "models" / name)
    for name, original in (("edited", "top_h"), ("moved", "loop_guard")):
        shutil.copytree(ROOT / "extensions" / original, folder / "extensions" / name)
    with Server(folder, "--extensions", "edited", "moved", "p_less", page=True) as server:
        yield server


def test_a_model_loads_although_extensions_have_broken(new_tab, server):
    tab, folder = new_tab(server), server.folder / "extensions"
    (folder / "edited" / "script.py").write_text("raise ValueError('a slip')")
    (folder / "moved").rename(folder / "elsewhere")
    ask(server, "model/load", name="first", options={})
    tab.expect_notice(re.compile("The extension edited is turned off.*ValueError: a slip"))
    tab.expect_notice("The extension moved is turned off")
    tab.wait_until_ready()
    tab.say(script("red"))
    expect(tab.bodies.last).to_have_text("red")
    listed = ask(server, "extension/listed")["extensions"]
    assert [each["name"] for each in listed if each["is_on"]] == ["p_less"]
    assert [each["name"] for each in listed if each["problem"]] == ["edited", "moved"]


def test_the_template_editor_shows_the_loaded_models_template(new_tab, server):
    ask(server, "model/load", name="first", options={})
    tab, own = new_tab(server), ask(server, "template/view")["source"]
    tab.open("Model")
    tab.page.get_by_text("Chat template", exact=True).click()
    expect(tab.field("Template")).to_have_value(own)
    tab.field("Template").fill("An edit")
    for name, text in (("second", own), ("first", "An edit")):
        ask(server, "model/load", name=name, options={})
        expect(tab.page.locator("#template-in-use")).to_contain_text(f"for {name}")
        expect(tab.field("Template")).to_have_value(text)


def test_a_chat_that_could_not_be_opened_does_not_open_later(tab):
    tab.say("The other chat " + script("a"))
    tab.press("New chat")
    expect(tab.bodies).to_have_count(0)
    tab.say("The open chat " + script("b"))
    with tab.cut_off():
        tab.page.locator("#chat-list").get_by_role("button", name="The other chat").click()
        tab.expect_notice("Tiller cannot be reached. What you have typed is kept.")
        tab.box.fill("Typed meanwhile " + script("c"))
    expect(tab.page.locator("#offline")).to_be_hidden()
    tab.box.press("Enter")
    expect(tab.bodies.last).to_have_text("c")
    expect(tab.bodies.first).to_contain_text("The open chat")


def test_signing_in_again_and_out(context, tmp_path):
    expect.set_options(timeout=30_000)
    page, label = context.new_page(), "Key (shown where Tiller was started)"

    def enter(key):
        page.get_by_label(label).fill(key)
        page.get_by_label(label).press("Enter")

    with Server(tmp_path, "--api-key", "ключах", page=True) as server:
        # The last byte of this key is a space in Latin-1.
        assert server.http.get("/v1/models", headers={"Authorization": "Bearer ключах".encode()}).status_code == 200
        page.goto(server.url)
        enter("ключах")
        expect(page.locator("#chat .title")).not_to_be_empty()
    page.get_by_label("Message", exact=True).fill("Typed meanwhile")
    with Server(tmp_path, "--api-key", "a%41; b", page=True, port=server.port) as server:
        enter("ключах")
        expect(page.get_by_text("That is not the key.")).to_be_visible()
        enter("a%41; b")
        expect(page.locator("#offline")).to_be_hidden()
        expect(page.get_by_role("dialog")).to_have_count(0)
        server.http.headers["x-api-key"] = "a%41; b"
        key = f"draft/{ask(server, 'chat/begin')}/message"
        wait_until(lambda: page.wait_for_timeout(50) or ask(server, "typed/sync", key=key)["text"] == "Typed meanwhile")
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_role("button", name="Open", exact=True)).to_be_visible()
        assert context.cookies() == []


def test_there_is_no_signing_out_without_a_key(site):
    answer = site.http.post("/ui/access/status", headers={"Cookie": "tiller_key=old"})
    assert answer.json() == {"can_sign_out": False}
