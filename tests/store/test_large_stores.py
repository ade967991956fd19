"""Long work in the store holds up no save, and costs no more than it must."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.support.cards import world_info
from modules.errors import StorageError
from modules.store.bin import BinStore
from modules.store.characters import Characters
from modules.store.chats import Chats
from modules.store.erasure import erase_deleted, erase_unfinished
from modules.store.lorebooks import Lorebooks
from modules.store.notebooks import EMPTY, Notebooks
from modules.store.search import SearchIndex
from modules.text.splices import Splice
from tests.support.folders import said


def in_another_thread(work):
    return ThreadPoolExecutor(1).submit(work).result(10)


def test_a_draft_is_saved_in_the_middle_of_an_import_a_search_and_a_reading(database):
    chats = Chats(database)
    chat, saves = chats.create_with("Mine", {}, [said("user", "tide")]), []

    def save():
        in_another_thread(lambda: chats.set_draft(chat, "message", str(len(saves))))
        saves.append(in_another_thread(chats.newest))

    def rows():
        for number in range(1000):
            if number == 900:
                save()
                erase_deleted(database)
                assert len(database.rows("SELECT id FROM messages")) > 500
            yield said("user", str(number)).row

    with chats.importing("Theirs", rows()) as imported:
        chats.reveal(imported, {})
    assert saves == [[(chat, "Mine")]] and len(chats.messages(imported)) == 1000
    with database.reading():
        before = chats.drafts(chat)
        save()
        assert chats.drafts(chat) == before
    texts_of = chats.searchable_texts
    chats.searchable_texts = lambda document: (save(), texts_of(document))[1]
    assert SearchIndex(chats).search("tide", 9) and chats.drafts(chat) == {"message": "3"}


def test_a_writer_in_a_loop_lets_a_waiting_one_in(database):
    order, has_begun = [], threading.Event()

    def other():
        has_begun.set()
        with database.transaction():
            order.append("other")

    with database.transaction():
        (thread := threading.Thread(target=other)).start()
        has_begun.wait()
        while not database._turnstile.locked():
            pass
    with database.transaction():
        order.append("loop")
    thread.join()
    assert order == ["other", "loop"]


def test_an_import_that_fails_or_is_killed_leaves_nothing(database):
    chats = Chats(database)
    for error in (StorageError, KeyboardInterrupt):
        with pytest.raises(error), chats.importing("Theirs", [said("user", "a").row]):
            raise error
        assert chats.newest() == BinStore(database).listed() == []
    assert len(database.rows("SELECT id FROM messages")) == 1
    erase_unfinished(database)
    assert database.rows("SELECT id FROM messages") == database.rows("SELECT id FROM documents") == []


def test_an_event_waits_for_the_commit(database):
    seen, chats = [], Chats(database)
    with database.transaction():
        chats.create("Kept", {})
        database.after_commit(lambda: seen.append(in_another_thread(chats.newest)))
    with pytest.raises(KeyError), database.transaction():
        database.after_commit(lambda: seen.append("rolled back"))
        raise KeyError
    assert seen == [[(1, "Kept")]]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_every_state_of_a_long_notebook_is_right_wherever_its_checkpoint_is(database, seed):
    notebooks, rng, checkpoints = Notebooks(database), random.Random(seed), set()
    notebook, node, texts = notebooks.new(), EMPTY, {EMPTY: ""}
    for _ in range(900):
        node = rng.choice(list(texts)[-300:]) if rng.random() < 0.005 else node
        start = rng.randint(0, length := len(texts[node]))
        splice = Splice(
            start, min(rng.choice([0, 0, 1, 4]), length - start), "".join(rng.choices("ab🌵", k=rng.randint(0, 5)))
        )
        parent, node = node, notebooks.add(notebook, node, splice)
        texts[node] = splice.applied_to(texts[parent])
        notebooks.touch(notebook, current=node)
        notebooks.update_checkpoint(notebook)
        checkpoints.update(database.rows("SELECT node FROM checkpoints"))
    assert len(checkpoints) > 5
    added = dict(database.rows("SELECT id, text FROM nodes"))
    for number in [*rng.sample(list(texts), 40), *list(texts)[-110:]]:
        fresh = Notebooks(database)
        assert fresh.text(notebook, own := fresh.node(notebook, number)) == texts[number]
        assert "".join(added[source][start:end] for source, start, end in fresh.pieces(notebook, own)) == texts[number]


def characters_read(database, work):
    """How much the database hands to Python meanwhile."""
    rows, total = database.rows, []
    database.rows = lambda *arguments: (total.append(len(repr(found := rows(*arguments)))), found)[1]
    work()
    database.rows = rows
    return sum(total)


def test_opening_a_notebook_reads_no_more_for_a_long_history(desk):
    database, store, read = desk.services.database, desk.notebooks.store, []
    for edits in (300, 3000):
        notebook = desk.notebooks.import_file(b"word " * 2000, "a.txt")["id"]
        with database.transaction():
            for number in range(edits):
                store.edit(notebook, Splice(number, 1, "x"))
        desk.run(desk.notebooks.sync(notebook))
        store.forget_texts()
        read.append(characters_read(database, lambda notebook=notebook: desk.run(desk.notebooks.sync(notebook))))
    assert read[1] < 1.1 * read[0]


@pytest.mark.parametrize("owner", ["lorebook", "card"])
def test_saving_an_entry_reads_and_writes_that_entry_alone(database, owner):
    characters, raw = Characters(database), world_info(*({"content": f"Fact {n}."} for n in range(3000)))
    books = Lorebooks(database, characters)
    number = books.add("A", raw) if owner == "lorebook" else characters.add({"name": "Orla", "character_book": raw})
    before, log = books.get(owner, number), database.path.with_name("tiller.db-wal")
    database.compact()
    assert characters_read(database, lambda: books.entries(owner, number).edit("7", {"content": "New."})) < 2000
    after = books.get(owner, number)
    assert log.stat().st_size < 30_000 < len(json.dumps(raw)) / 30
    assert after.entries["7"].content == "New." and after.entries["8"] is before.entries["8"]


def test_search_finds_words_that_lie_far_apart_and_follows_changes(database):
    chats = Chats(database)
    chat = chats.create_with("Harbour", {}, [said("user", "heron " + "tide " * 30_000 + "lighthouse’s")])
    index = SearchIndex(chats)
    [found] = index.search("lighthouse’s HERON harb t", 9)
    assert "lighthouse’s" in found.passage[1::2]
    chats.set_message_deleted(chat, 1, True)
    assert index.search("heron", 9) == [] and index.search("harb", 9) == [(chat, "Harbour", [])]
    chats.set_deleted(chat, True)
    assert index.search("harb", 9) == []
