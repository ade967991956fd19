"""What makes something new moves the focus there, unless the user has gone to another box meanwhile."""

import json

import pytest
from playwright.sync_api import expect

from benchmarks.support.cards import world_info
from tests.support.pages import ask


def check_focus(tab, button, command, usual, other):
    button.click()
    expect(tab.field(usual)).to_be_focused()
    held = []
    tab.page.route(f"**/ui/{command}", lambda route: held.append(route))
    with tab.page.expect_request(f"**/ui/{command}"):
        button.click()
    tab.field(other).click()
    held[0].continue_()
    tab.page.wait_for_timeout(1000)  # no event says that the focus stays
    expect(tab.field(other)).to_be_focused()


@pytest.mark.parametrize(("kind", "usual"), [("chat", "Message"), ("notebook", "Notebook text")])
def test_a_new_document(tab, kind, usual):
    tab.open(kind.title())
    check_focus(tab, tab.page.locator(f"#{kind}-list .new"), f"{kind}/begin", usual, f"Search {kind}s")


def test_a_new_character(tab, site):
    before = {each["id"] for each in ask(site, "character/listed")}
    tab.press("Characters")
    check_focus(tab, tab.dialog.locator(".new"), "character/create", "Name", "Description")
    for number in {each["id"] for each in ask(site, "character/listed")} - before:
        ask(site, "character/delete", id=number)


def test_a_new_lore_entry(tab):
    tab.press("Memory", "Edit or import lorebooks")
    tab.upload("Import lorebooks", ("Hills.json", json.dumps(world_info({"key": ["hill"]})).encode()))
    expect(tab.field("Keys")).to_have_value("hill")
    check_focus(tab, tab.dialog.locator(".new"), "lorebook/add", "Title", "What the model is told")
