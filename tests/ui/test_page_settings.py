"""The Sampler tab's controls: their labels, which of them show, and what they accept."""

import json
import re
import sqlite3
from contextlib import closing

from playwright.sync_api import expect

from tests.support.pages import ask
from tests.support.servers import wait_until


def value(site, name):
    return ask(site, "settings/view", id=0)["values"][name]


def test_what_is_on_comes_first_and_a_label_finds_the_rest(tab):
    tab.field("Preset").select_option("Balanced")
    tab.open("Sampler")
    shown = tab.page.locator("[id^=setting-]:visible")
    expect(shown.locator("code")).to_have_text(["temperature", "min_p", "dry_multiplier"])
    tab.field("number input for Min-p").fill("0")
    expect(tab.page.locator("#sampler-head")).to_contain_text("With your changes")
    expect(shown).to_have_count(3)
    tab.press("DRY")
    expect(shown.nth(2)).to_contain_text(re.compile(r"Repeat length that DRY allows\s+dry_allowed_length The penalty"))
    for label, name in (("Min-p", "min_p"), ("Top-p", "top_p"), ("Banned phrases", "banned_strings")):
        tab.field("Find a setting").fill(label)
        expect(shown.first).to_have_id(f"setting-{name}")
    tab.field("Find a setting").fill("avoid_letter")
    expect(shown).to_contain_text("Avoid letter")


def test_a_number_box_takes_what_the_api_takes_and_is_never_left_empty(tab, site):
    def empty(box):
        box.press("End")
        for _ in box.input_value():
            box.press("Backspace")
        box.press("Tab")
        expect(box).to_have_value("0.75")
        wait_until(lambda: value(site, "temperature") == 0.75)

    tab.field("Temperature").fill("0.75")
    tab.field("Temperature").blur()
    empty(tab.field("Temperature"))
    tab.open("Sampler")
    empty(tab.control("temperature"))
    (box := tab.control("top_k")).fill("500")
    box.press("Tab")
    tab.control("seed").fill("3")
    wait_until(lambda: value(site, "seed") == "3")
    assert (value(site, "top_k"), tab.control("top_k").input_value()) == (500, "500")


def test_a_faulty_rule_is_refused_at_its_field(tab, site):
    tab.open("Sampler")
    for name, text, problem in (("regex", "(ab", "unclosed group"), ("bans", "/foo.*/", "do not work here")):
        tab.control(name).fill(text)
        expect(tab.page.locator(f"#setting-{name}")).to_have_attribute("data-note", re.compile(problem))
        assert value(site, name) == ""
    tab.control("regex").fill("(ab)")
    expect(tab.page.locator("#setting-regex")).not_to_have_attribute("data-note", re.compile("."))
    tab.open("Chat")
    tab.say("Anything.")
    expect(tab.bodies.last).to_have_text("ab")


def test_the_stages_keep_their_order_when_an_extensions_stage_is_gone(tab, site):
    fields = json.dumps({"sampler_priority": ["min_p", "top_h", "repetition_penalty", "top_k"]})
    with closing(sqlite3.connect(site.folder / "tiller.db")) as database, database:
        database.execute("UPDATE settings SET fields = ? WHERE scope = 0", [fields])
    tab.open("Sampler")
    tab.press("Order")
    expect(tab.page.locator("#order code").first).to_have_text("min_p")
    expect(tab.page.locator("#setting-sampler_priority")).to_have_attribute("data-note", re.compile("Skipped.*top_h"))
