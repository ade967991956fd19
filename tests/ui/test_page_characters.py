"""New chats, a character's chats, and the files that bring them."""

import json

import pytest
from playwright.sync_api import expect

from benchmarks.support.cards import png_card, world_info
from benchmarks.support.scripted import script
from modules.formats.file_kinds import kinds_of
from tests.support.pages import ask
from tests.support.servers import Server


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """These tests have a server of their own, because they leave characters and lorebooks behind."""
    with Server(tmp_path_factory.mktemp("characters"), page=True) as server:
        yield server


def card(name, greeting="Hello."):
    return {"spec": "chara_card_v2", "data": {"name": name, "first_mes": greeting}}


def as_file(name, content):
    return name, json.dumps(content).encode()


def named(site, name):
    return [each for each in ask(site, "character/listed") if each["name"] == name]


def test_a_new_chat_has_the_persona_that_was_set_last(tab):
    tab.say("An older chat " + script("a"))
    tab.press("New chat")
    expect(tab.bodies).to_have_count(0)
    tab.press("Prompt")
    with tab.page.expect_response(lambda response: "A sailor." in (response.request.post_data or "")):
        tab.field("Persona").fill("A sailor.")
    tab.page.locator("#chat-list").get_by_role("button", name="An older chat").click()
    expect(tab.field("Persona")).to_have_value("")
    tab.field("Persona").fill("A baker.")
    tab.press("New chat")  # The box is not saved yet.
    expect(tab.bodies).to_have_count(0)
    expect(tab.field("Persona")).to_have_value("A baker.")


def test_an_unused_chat_follows_its_card_and_used_ones_get_titles_that_differ(tab):
    title = tab.page.locator("#chat .title")
    tab.press("Characters")
    tab.upload("Import cards", as_file("ada.json", card("Ada", "I am {{char}}.")))
    expect(tab.field("Name")).to_have_value("Ada")
    tab.press("Chat with character")
    expect(tab.bodies).to_have_text(["I am Ada."])
    tab.press("Characters")
    tab.field("Name").fill("Bea")
    tab.press("Close")
    expect(title).to_have_text("Bea")
    expect(tab.bodies).to_have_text(["I am Bea."])

    words = script("a")
    tab.say(words)
    expect(title).to_have_text(f"Bea: {words}")
    tab.press("Characters", "Chat with character")
    expect(title).to_have_text("Bea")
    tab.say(words)
    expect(title).to_have_text(f"Bea: {words} (2)")
    tab.press("Characters")
    with tab.page.expect_response(lambda response: "Cora" in (response.request.post_data or "")):
        tab.field("Name").fill("Cora")
    tab.reload()
    expect(tab.bodies.first).to_have_text("I am Bea.")  # A chat that has been used stays as it was written.


def test_an_exported_chat_finds_its_edited_card_or_brings_the_picture(site):
    def imported(data):
        return ask(site, "chat/view", id=ask(site, "chat/import_file", data, name="a.json")["id"])["character"]["id"]

    def picture(character):
        return site.http.get("/ui/character/picture", params={"id": character}).content

    character = ask(site, "character/import_file", png_card(card("Dara")), name="dara.png")["id"]
    chat = ask(site, "chat/begin", character=character)
    exported = site.http.get("/ui/chat/export", params={"id": chat, "suffix": "json"}).content
    ask(site, "typed/sync", key=f"character/{character}/description", text="She has changed.")
    assert imported(exported) == character and len(named(site, "Dara")) == 1

    ask(site, "character/delete", id=character)
    copy = imported(exported)
    assert copy != character and picture(copy) == picture(character) != b""

    damaged = json.dumps(json.loads(exported) | {"picture": "bm8="})
    refusal = site.http.post("/ui/chat/import_file", params={"name": "a.json"}, content=damaged)
    assert "its picture should be a PNG" in refusal.json()["error"]["message"]


def test_any_import_takes_any_known_file(tab, site):
    chat = as_file("talk.json", {"internal": [["Any boats?", "None."]]})
    tab.upload("Import", as_file("edda.json", {"data": card("Edda")["data"]}), chat, ("Tale.txt", b"Once."))
    tab.expect_notice("edda.json is a character card. It is now under Characters.")
    expect(tab.bodies).to_have_text(["Any boats?", "None."])
    assert len(named(site, "Edda")) == 1 and ask(site, "notebook/listed")["found"][0]["title"] == "Tale"

    tab.press("Characters")
    tab.upload("Import cards", as_file("Marsh.json", world_info({"key": ["reed"]})), ("Hot.yaml", b"temperature: 1.7"))
    tab.expect_notice("Hot.yaml is a preset")
    assert "Marsh" in str(ask(site, "lorebook/listed")) and not named(site, "Marsh") + named(site, "Hot")
    settings = ask(site, "settings/view", id=0)
    assert "Hot" in settings["presets"]
    expect(tab.page.locator("#chat").get_by_label("Temperature", exact=True)).not_to_have_value("1.7")


@pytest.mark.parametrize(
    ("name", "content", "kinds"),
    [
        ("a.yaml", b"name: Ada\ncontext: A pilot.", ["character"]),
        ("a.json", b'{"data": {"name": "Ada", "character_book": {"entries": []}}}', ["character", "lorebook"]),
        ("a.json", b'{"spec": "lorebook_v3", "data": {"name": "Coast", "entries": []}}', ["lorebook"]),
        ("a.json", b'{"name": "Hot", "temp": 1.7}', ["preset"]),
        ("a.json", b'{"data": [["Hi", "Hello"]]}', ["chat"]),
        ("a.json", b'{"tiller_chat": 1, "card": {"first_mes": ""}}', ["chat"]),
        ("a.bin", b"GGUF", ["dial"]),
        ("a.md", b"temperature: 3", ["notebook", "bans"]),
        ("a.txt", b'{"mes": "Hello"}', []),
        ("a.json", b'{"first_mes": ', []),
        ("a.json", b"null", []),
    ],
)
def test_the_kinds_of_a_file(name, content, kinds):
    assert kinds_of(content, name) == kinds


def test_after_a_reload_typing_goes_on_where_it_was(tab):
    tab.say(script("a"))
    with tab.page.expect_response(lambda response: "Half a" in (response.request.post_data or "")):
        tab.box.fill("Half a")
    tab.reload()
    expect(tab.box).to_have_value("Half a")
    tab.page.keyboard.type(" thought")
    expect(tab.box).to_have_value("Half a thought")
