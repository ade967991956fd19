"""What is typed is never dropped, whatever becomes of the server's disk, the browser's storage or the document."""

import re
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psutil
import pytest
from playwright.sync_api import expect

from tests.support.pages import ask

FILL_STORAGE = """() => {
  for (let size = 1 << 22, n = 0; size; ) try { localStorage.setItem(`${n++}`, "x".repeat(size)) } catch { size >>= 1 }
}"""


@contextmanager
def full_disk(server):
    """The system refuses every write to a file."""
    if not hasattr(psutil.Process, "rlimit"):
        pytest.skip("needs limits that can be set on a running process")
    process = psutil.Process(server.process.pid)
    limits = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, limits)


def banner(tab):
    return tab.page.locator("#unsaved")


def unsaved_texts(tab):
    tab.press("Show text", within=banner(tab))
    texts = tab.dialog.get_by_label("Unsaved text").evaluate_all("all => all.map(each => each.value)")
    return sorted(texts)


def shown(tab, kind):
    return int(tab.page.evaluate("kind => sessionStorage.getItem(`tiller / ${kind}`)", kind))


def draft(site, chat):
    return ask(site, "typed/sync", key=f"draft/{chat}/message")["text"]


def test_text_typed_on_a_full_disk_outlives_a_reload_and_a_new_tab_hands_it_in(new_tab, site):
    tab = new_tab()
    ask(site, "bans/create", id=0, name="Full")
    tab.new_notebook("Start. ")
    with full_disk(site):
        tab.page.keyboard.type("In the notebook.")
        expect(banner(tab)).to_be_visible()
        tab.open("Chat")
        tab.box.fill("In the draft.")
        tab.press("Steer", "Edit Full")
        tab.field("One ban on each line").fill("wolf")
        expect(tab.dialog).to_contain_text("Not saved")
        tab.reload()
        expect(tab.box).to_have_value("In the draft.")
        expect(banner(tab)).to_be_visible()
        assert unsaved_texts(tab) == ["In the draft.", "In the notebook.", "wolf"]
        chat = shown(tab, "chat")
        tab.page.close()
    tab = new_tab()
    tab.open("Notebook")
    tab.expect_text("Start. In the notebook.")
    tab.page.wait_for_function("!Object.keys(localStorage).some(name => name.includes('unsaved'))")
    assert (draft(site, chat), ask(site, "bans/text", name="Full")) == ("In the draft.", "wolf")
    expect(banner(tab)).to_be_hidden()


def test_an_open_tab_tries_again_by_itself_even_with_a_full_browser(tab, site):
    tab.new_notebook("Start. ")
    asked = []
    tab.page.on("dialog", lambda question: (asked.append(question.type), question.accept()))
    with full_disk(site):
        tab.page.evaluate(FILL_STORAGE)
        tab.page.keyboard.type("Kept.")
        expect(banner(tab)).to_contain_text("Keep this tab open")
        tab.reload()
        expect(banner(tab)).to_contain_text("Keep this tab open")
        tab.open("Chat")
        tab.box.fill("Typed once.")
        tab.field("Banned phrases").fill("owl")
        expect(tab.page.locator("#chat aside")).to_contain_text("Not saved")
    expect(banner(tab)).to_be_hidden()
    tab.expect_text("Start. Kept.")
    assert asked == ["beforeunload"] and draft(site, shown(tab, "chat")) == "Typed once."
    expect(tab.page.locator("#chat aside")).not_to_contain_text("Not saved")
    assert ask(site, "settings/view", id=0)["values"]["banned_strings"] == "owl"


def test_text_for_what_is_gone_for_good_is_offered_until_it_is_discarded(tab, site):
    tab.new_notebook("Start. ")
    documents = {kind: shown(tab, kind) for kind in ("chat", "notebook")}
    with tab.cut_off():
        tab.page.keyboard.type("Orphaned.")
        tab.open("Chat")
        tab.box.fill("An orphaned draft.")
        for kind, number in documents.items():
            ask(site, f"{kind}/delete", id=number)
        ask(site, "bin/empty")
    tab.expect_notice("This chat has been deleted")
    tab.expect_notice("This notebook has been deleted")
    tab.reload()
    assert unsaved_texts(tab) == ["An orphaned draft.", "Start. Orphaned."]
    card = tab.dialog.locator("section", has_text="A notebook")
    tab.press("Copy", within=card)
    assert tab.page.evaluate("navigator.clipboard.readText()") == "Start. Orphaned."
    tab.press("Discard", within=card)
    tab.press("Discard text")
    expect(card).to_have_count(0)
    assert tab.download("Download") == b"An orphaned draft."
    tab.press("Discard", "Discard text")
    expect(banner(tab)).to_be_hidden()


def test_a_notebook_that_went_back_to_a_backup_offers_the_newer_text_and_works_on(tab, site):
    tab.new_notebook("In the backup.")
    with closing(sqlite3.connect(site.folder / "tiller.db")) as database:
        notebook = shown(tab, "notebook")
        [details] = database.execute("SELECT details FROM documents WHERE id = ?", [notebook]).fetchone()
        tab.page.keyboard.insert_text(" Newer.")
        tab.wait_until_saved()
        with tab.cut_off(), database:
            tab.page.keyboard.type(" Newest.")
            database.execute("DELETE FROM nodes WHERE notebook = ? AND text = ' Newer.'", [notebook])
            database.execute("UPDATE documents SET details = ? WHERE id = ?", [details, notebook])
    tab.expect_text("In the backup.")
    tab.sheet.fill("In the backup. Again.")
    tab.wait_until_saved()
    assert unsaved_texts(tab) == ["In the backup. Newer. Newest."]


def test_two_tabs_each_add_a_ban_and_one_whose_answer_was_lost_stands_once(new_tab, site):
    ask(site, "bans/import_file", b"wolf", id=0, name="Shared.txt")
    first, second = new_tab(), new_tab()
    for tab in (first, second):
        tab.press("Steer", "Edit Shared")
        expect(tab.field("One ban on each line")).to_have_value("wolf")
    with second.cut_off():
        second.page.route("**/typed/sync", lambda route: (route.fetch(), route.abort()), times=1)
        second.field("One ban on each line").fill("wolf\nfo")
        expect(first.field("One ban on each line")).to_have_value("wolf\nfo")
        first.field("One ban on each line").fill("wolf\nfo\nred hen")
        second.field("One ban on each line").fill("wolf\nfox")
        expect(first.dialog.get_by_role("status")).to_have_text("Saved")
    for tab in (first, second):
        expect(tab.field("One ban on each line")).to_have_value(re.compile(r"^wolf\n(red hen\nfox|fox\nred hen)$"))


def test_simultaneous_saves_of_a_list_of_bans_all_stay(site):
    name, together = ask(site, "bans/import_file", b"wolf", id=0, name="Crowded.txt")["name"], threading.Barrier(8)

    def add(number):
        together.wait()
        ask(site, "typed/sync", key=f"bans/{name}", base="wolf", text=f"wolf\nfox {number}")

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(add, range(8)))
    assert sorted(ask(site, "bans/text", name=name).split("\n")) == [*(f"fox {number}" for number in range(8)), "wolf"]
