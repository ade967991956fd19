import re

import pytest
from playwright.sync_api import expect

from tests.support.scripted import script

CHOICES = script(rows=[{"red": 1}, {" fox": 0.99, " sea": 0.01}, {".": 1}])


def start(tab, text):
    tab.open("Notebook")
    expect(tab.sheet).to_be_editable()
    with tab.page.expect_response("**/notebook/new"):
        tab.press("New notebook")
    expect(tab.sheet).to_have_value("")
    tab.sheet.fill(text)


def place_cursor(tab, start, end=None):
    tab.sheet.evaluate("(box, range) => (box.focus(), box.setSelectionRange(...range))", [start, end or start])


def test_it_continues_from_the_cursor_undoes_and_saves_itself(tab):
    before = "🌵 " + script("red", " fox")
    start(tab, before + " END")
    place_cursor(tab, len(before) + 1)  # JavaScript counts the cactus twice
    tab.page.keyboard.press("Control+Enter")
    expect(tab.sheet).to_have_value(before + "red fox END")
    tab.page.keyboard.type("!")
    expect(tab.page.locator("#saved")).to_have_text("Saved")
    tab.reload()
    tab.open("Notebook")
    expect(tab.sheet).to_have_value(before + "red fox! END")
    assert tab.download("Export as text") == before + "red fox! END"
    for expected in ("red fox END", " END"):
        tab.press("Undo")
        expect(tab.sheet).to_have_value(before + expected)
    tab.press("✦ red fox", tab.page.locator("#tree"))
    expect(tab.sheet).to_have_value(before + "red fox END")


def test_continuations_side_by_side_retry_and_replay(tab):
    prompt = script(rows=[{"a": 0.5, "b": 0.5}] * 24)
    start(tab, prompt)
    tab.field("number input for Continuations").fill("3")
    tab.press("Generate")
    cards = tab.page.locator("#continuations button")
    expect(cards).to_have_text([re.compile("^[ab]{24}$")] * 3)
    tab.wait_for_end()
    texts = cards.all_text_contents()
    assert len(set(texts)) == 3
    cards.nth(1).click()
    expect(tab.sheet).to_have_value(prompt + texts[1])
    expect(tab.page.locator("#span-facts")).to_contain_text("Seed")
    tab.press("Replay")
    expect(cards).to_have_text([*texts, texts[1]])
    tab.wait_for_end()
    tab.press("Retry")
    expect(cards).to_have_count(7)


def test_colours_alternatives_and_bans(tab):
    start(tab, CHOICES)
    tab.open("Sampler")
    tab.field("number input for top_k").fill("1")
    tab.open("Notebook")
    tab.field("Colour tokens by probability").check()
    tab.press("Generate")
    expect(tab.page.locator("#backdrop span")).to_have_text(["red", "fox", "."])
    box = tab.page.locator("#backdrop span").nth(1).bounding_box()
    tab.page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    tab.page.get_by_role("button", name="·sea 1.0%").click()
    expect(tab.sheet).to_have_value(CHOICES + "red sea.")
    tab.press("Replay")
    expect(tab.page.locator("#continuations button")).to_have_text(["red fox.", "red sea.", "red sea."])
    tab.wait_for_end()
    tab.page.locator("#continuations button").first.click()
    expect(tab.sheet).to_have_value(CHOICES + "red fox.")
    place_cursor(tab, len(CHOICES) + 3, len(CHOICES) + 7)
    tab.press("Ban selection")
    tab.expect_notice("Banned “fox”")
    tab.press("Retry")
    expect(tab.page.locator("#continuations button").nth(3)).to_have_text("red sea.")


def test_a_stale_tab_keeps_its_text_as_a_branch(new_tab):
    first = new_tab()
    start(first, "Shared.")
    expect(first.page.locator("#saved")).to_have_text("Saved")
    second = new_tab()
    second.open("Notebook")
    expect(second.sheet).to_have_value("Shared.")
    first.sheet.fill("Shared. Newer work.")
    expect(first.page.locator("#saved")).to_have_text("Saved")
    second.sheet.fill("Shared. Stale words.")
    second.expect_notice("kept as a branch")
    expect(second.sheet).to_have_value("Shared. Newer work.")
    second.page.locator("#tree button", has_text="Stale words").click()
    expect(second.sheet).to_have_value("Shared. Stale words.")


@pytest.mark.parametrize("how", ["Stop", "Escape"])
def test_stopping_the_notebook_leaves_the_chat_alone(tab, site, how):
    endless = script(" word", loop=True, delay=0.05)
    tab.send(endless)
    start(tab, endless)
    tab.press("Generate")
    expect(tab.page.locator("#backdrop mark")).to_contain_text("word word")
    tab.press("Stop") if how == "Stop" else tab.page.keyboard.press("Escape")
    expect(tab.sheet).to_have_value(re.compile("word word"))
    tab.open("Chat")
    expect(tab.page.locator(".message.writing")).to_be_visible()
    tab.press("Stop")
    tab.wait_for_end()
