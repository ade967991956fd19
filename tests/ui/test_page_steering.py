"""Dials, lists of bans and extensions in the browser."""

import re

from playwright.sync_api import expect

from benchmarks.support.scripted import script
from tests.support.pages import ask
from tests.support.servers import Server

EXTENSION = """'''Says its word.'''
from pydantic import BaseModel
from modules.extensions.interface import EndReply, Extension, Processor, Stage
from .word import WORD

class Options(BaseModel):
    loudness: int = 1

class Ends(Processor):
    def apply(self, candidates):
        raise EndReply(WORD)

def add_system(prompt, settings):
    return [{"role": "system", "content": WORD * settings.loudness}, *prompt] if isinstance(prompt, list) else prompt

def routes(router):
    router.get("/word")(lambda: WORD)

stage = Stage(name="ends", build=lambda settings, context: Ends())
extension = Extension(settings=Options, stages=[stage], change_prompt=add_system, routes=routes)
"""


def test_a_dial_is_made_tried_and_set(new_tab, real):
    tab = new_tab(real)
    tab.new_notebook("That evening she felt")
    tab.press("Steer")
    expect(tab.page.locator("#notebook .dial")).to_have_count(6 + len(list(real.folder.glob("dials/*"))))
    tab.field("Away from").fill("<b>sad")
    tab.field("Toward").fill("happy")
    tab.press("Add", "Try <b>sad to happy")
    texts = tab.page.locator(".compared .card p")
    expect(texts).to_have_count(3, timeout=120_000)
    assert len(set(texts.all_inner_texts())) == 3
    tab.press("Set the dial to +1")
    expect(tab.field("<b>sad to happy")).to_have_value("1")
    tab.field("<b>sad to happy").press("ArrowLeft")
    tab.open("Sampler")
    expect(tab.control("dials")).to_have_value('[{"toward": "happy", "away_from": "<b>sad", "strength": 0.9}]')
    tab.open("Notebook")
    tab.press("More about <b>sad to happy", "Remove")
    expect(tab.field("<b>sad to happy")).to_have_count(0)
    assert ask(real, "settings/view", id=0)["values"]["dials"] == ""


def test_a_list_of_bans_outlasts_a_preset_and_shows_what_it_took_back(tab):
    tab.press("Steer")
    tab.upload("Import lists", ("Beasts.json", b'["wolf"]'))
    expect(tab.field("Beasts")).to_be_checked()
    tab.press("Edit Beasts")
    tab.field("One ban on each line").fill("wolf\n*")
    expect(tab.dialog).to_contain_text("line 2 (*): it would ban everything")
    tab.press("Close")
    tab.expect_notice("Not saved")
    tab.press("Edit Beasts")
    expect(tab.field("One ban on each line")).to_have_value("wolf\n*")
    tab.field("One ban on each line").fill("wolf\nred * rose")
    tab.press("Close", "Settings")
    tab.field("Preset").select_option("Deterministic")
    prompt = script(rows=[{"red": 0.9, "flower": 0.1}, {" fox": 1}, {" rose": 1}])
    tab.say(prompt)
    expect(tab.bodies.last).to_have_text("flower fox rose")
    tab.press("1 taken back")
    expect(tab.page.locator(".tokens del")).to_have_text("red fox rose")
    tab.new_notebook(prompt)
    tab.press("Generate")
    expect(tab.page.locator("#banned del")).to_have_text("red fox rose")
    tab.press("Steer", "More about Beasts", "Delete")
    expect(tab.field("Beasts")).to_have_count(0)
    tab.press("Retry")
    tab.expect_text(f"{prompt}red fox rose")


def test_an_extension_is_turned_on_edited_reloaded_and_remembered(new_tab, tmp_path):
    def ending():
        return server.complete("a", max_tokens=1)["choices"][0].get("finish_detail")

    (folder := tmp_path / "extensions/mine").mkdir(parents=True)
    (folder / "script.py").write_text(EXTENSION)
    (folder / "word.py").write_text("WORD = 'one'")
    with Server(tmp_path, page=True) as server:
        tab = new_tab(server)
        tab.open("Sampler")
        tab.press("Extensions")
        with tab.page.expect_navigation():
            tab.field("mine").click()
        expect(tab.page.locator("#setting-loudness")).to_be_visible()
        chat = {"messages": [{"role": "user", "content": "hi"}], "loudness": 2}
        assert "[system]oneone" in server.http.post("/v1/internal/chat-prompt", json=chat).json()["prompt"]
        (folder / "word.py").write_text("\nWORD = 1 / 0")
        tab.press("Reload mine")
        expect(tab.page.locator(".traceback")).to_contain_text(re.compile(r'word.py", line 2.*ZeroDivision', re.DOTALL))
        assert ending() == "one"
        (folder / "word.py").write_text("WORD = 'another'")
        with tab.page.expect_navigation():
            tab.press("Reload mine")
        assert ending() == server.http.get("/extensions/mine/word").json() == "another"
        tab.page.close()
    with Server(tmp_path, page=True) as server:
        assert ending() == "another"
        assert ask(server, "extension/turn", name="mine", is_on=False)
        assert ending() is None and server.http.get("/extensions/mine/word").status_code == 404


def test_the_sampler_tab_stays_with_its_document_over_a_reload(tab):
    tab.new_notebook("Once")
    tab.open("Sampler")
    tab.page.reload()
    expect(tab.field("Only for “Untitled”").or_(tab.field("Only for “Once”"))).to_be_enabled()
