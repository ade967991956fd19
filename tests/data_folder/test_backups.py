"""Backups and restores: whole or not at all."""

import io
import json
import os
import stat
import subprocess
import sys
import threading
import zipfile
from contextlib import closing

import pytest

from modules.cli.main import run
from modules.data_folder.folder import DataFolder
from modules.data_folder.opening import open_database
from modules.data_folder.snapshots import list_snapshots
from modules.store.chats import Chats
from modules.store.preferences import Preferences
from tests.support.folders import digest_of, files_of, old_folder, said, small_folder, state_of
from tests.support.killing import MOMENTS
from tests.support.pages import ENDLESS, ask
from tests.support.servers import ROOT, Server


def tiller(command, file, folder):
    return run([command, str(file), "--data-dir", str(folder)])


@pytest.fixture
def backup(tmp_path):
    assert tiller("backup", tmp_path / "other.zip", small_folder(tmp_path / "other", "heron")) == 0
    return tmp_path / "other.zip"


@pytest.mark.slow
def test_a_backup_of_a_running_server_comes_back_identical_in_an_empty_folder(tmp_path):
    folder = small_folder(old_folder(tmp_path / "first"), "heron")
    for name in ("notes/plans é.txt", "models/big/model.gguf", "my models/config.json", "my models/a.safetensors"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    with Server(folder, page=True) as server:
        before = server.http.get("/ui/everything/export").content
        assert tiller("backup", backup := folder / "backup.zip", folder) == tiller("backup", backup, folder) == 0
        assert tiller("restore", backup, folder) == 1
        state = state_of(folder)
    empty = tmp_path / "second"
    assert tiller("restore", backup, empty) == 0
    left_out = {"backup.zip", "my models/config.json", "my models/a.safetensors"}
    assert state_of(empty) == {name: value for name, value in state.items() if name not in left_out}
    assert "notes/plans é.txt" in state and not (empty / "models").exists() and not list_snapshots(DataFolder(empty))
    with Server(empty, page=True) as server:
        assert server.http.get("/ui/everything/export").content == before
    assert sorted(zipfile.ZipFile(io.BytesIO(before)).namelist()) == [
        "characters/Orla.png",
        *(f"chats/{name}.{suffix}" for name in ("Orla", "heron") for suffix in ("json", "md")),
        "lorebooks/Harbour.json",
        "lorebooks/orchard.json",
        "notebooks/Light.md",
    ]


def test_a_backup_during_writes_holds_one_state(tmp_path, database):
    chats, is_done, counts = Chats(database), threading.Event(), set()
    chat = chats.create_with("Growing", {"count": 0}, [])

    def write():
        while not is_done.wait(0.001):
            with database.transaction():
                chats.add(chat, said("user", "word " * 200))
                chats.note(chat, count=chats.get(chat).details["count"] + 1)

    (writer := threading.Thread(target=write)).start()
    try:
        for number in range(6):
            assert tiller("backup", tmp_path / "backup.zip", tmp_path) == 0
            copy = tmp_path / f"models/{number}"
            assert tiller("restore", tmp_path / "backup.zip", copy) == 0
            with closing(open_database(DataFolder(copy))) as restored:
                counts.add(count := Chats(restored).get(chat).details["count"])
                assert len(Chats(restored).rows(chat)) == count
    finally:
        is_done.set()
        writer.join()
    assert len(counts) > 3


def test_a_restore_keeps_what_it_replaces_and_that_can_be_restored(tmp_path, backup):
    before = state_of(folder := small_folder(tmp_path / "data", "otter"))
    assert tiller("restore", backup, folder) == 0 and state_of(folder) == state_of(tmp_path / "other")
    [kept] = list_snapshots(DataFolder(folder))
    assert tiller("restore", kept.path, folder) == 0 and state_of(folder) == before


def changed(backup, **members):
    with zipfile.ZipFile(backup) as old, zipfile.ZipFile(output := io.BytesIO(), "w") as new:
        for name, data in ({name: old.read(name) for name in old.namelist()} | members).items():
            if data is not None:
                new.writestr(name, data)
    return output.getvalue()


def test_a_truncated_or_foreign_archive_is_refused_and_changes_nothing(tmp_path, backup, capsys):
    def database_after(statement):
        with closing(open_database(DataFolder(small_folder(path := tmp_path / str(len(statement)), "a")))) as database:
            database.write(statement)
        return {"tiller.db": (path / "tiller.db").read_bytes()}

    whole, pages = backup.read_bytes(), zipfile.ZipFile(backup).read("tiller.db")
    (link := zipfile.ZipInfo("presets/link")).external_attr = (stat.S_IFLNK | 0o777) << 16
    with zipfile.ZipFile(linked := io.BytesIO(whole), "a") as packed:
        packed.writestr(link, "../..")
    trigger = "CREATE TRIGGER theirs AFTER INSERT ON drafts BEGIN DELETE FROM messages; END"
    outside = ("../up.txt", "presets/../../up.txt", str(tmp_path / "up.txt"), "C:/up.txt", "presets\\..\\..\\up.txt")
    cases = [
        *((whole[:length], "cut short") for length in (0, 100, len(whole) // 2, len(whole) - 1)),
        (whole[:300] + bytes(50) + whole[350:], "damaged"),
        (whole[:100] + whole, "cut short"),
        (changed(backup, **{"tiller-backup.json": None}), "not a backup"),
        (changed(backup, **{"tiller-backup.json": '{"tiller_backup": 2}'}), "newer Tiller"),
        (changed(backup, **{"tiller.db": pages[: len(pages) // 2]}), "of no use"),
        (changed(backup, **database_after("PRAGMA user_version = 99")), "newer Tiller"),
        (changed(backup, **database_after("DROP TABLE nodes")), "another kind"),
        (changed(backup, **database_after(trigger)), "another kind"),
        *((changed(backup, **{path: "text"}), "outside the data folder") for path in outside),
        (linked.getvalue(), "outside the data folder"),
        (changed(backup, **{"Models/a.gguf": "text"}), "no backup of Tiller's holds"),
    ]
    before = files_of(folder := old_folder(tmp_path / "data"))
    for data, words in cases:
        (file := tmp_path / "theirs.zip").write_bytes(data)
        assert tiller("restore", file, folder) == 1
        assert words in (error := capsys.readouterr().err) and "theirs.zip" in error
        assert files_of(folder) == before and not (tmp_path / "up.txt").exists()


def test_a_backup_replaces_no_other_file_and_never_a_good_one_with_a_damaged_one(tmp_path, backup, capsys):
    folder, good = tmp_path / "other", backup.read_bytes()
    (novel := tmp_path / "novel.txt").write_text("It was a dark night.")
    assert tiller("backup", novel, folder) == tiller("backup", folder / "tiller.db", folder) == 1
    assert tiller("backup", backup, tmp_path / "mistyped") == 1 and "--data-dir" in capsys.readouterr().err
    os.truncate(folder / "tiller.db", 20_000)
    assert tiller("backup", backup, folder) == 1 and "is damaged" in capsys.readouterr().err
    assert (backup.read_bytes(), novel.read_text()) == (good, "It was a dark night.")
    assert tiller("restore", backup, folder) == 0 and "heron" in state_of(folder)["messages"][0]


def test_links_are_followed_only_among_tillers_own_files(tmp_path, capsys):
    folder, synced = small_folder(tmp_path / "data", "otter"), small_folder(tmp_path / "synced", "heron")
    for link, target in (("bans", synced / "presets"), ("elsewhere", synced), ("presets/loop", folder)):
        (folder / link).symlink_to(target)
    assert tiller("backup", tmp_path / "a.zip", folder) == tiller("restore", tmp_path / "a.zip", folder) == 0
    assert capsys.readouterr().out.count("it is a link") == 2
    assert (folder / "bans/heron.yaml").exists() and (synced / "presets/heron.yaml").exists()


def test_the_page_restores_nothing_that_runs_and_stops_a_running_reply_first(tmp_path):
    with closing(open_database(DataFolder(other := small_folder(tmp_path / "other", "heron")))) as database:
        Preferences(database).set("extensions", ["heron", "example"])
        Chats(database).add(1, said("assistant", "It has the id of the reply that is being written."))
        Chats(database).add(1, said("assistant", "And so has this."))
    (other / "run me.sh").write_text("true")
    assert tiller("backup", tmp_path / "other.zip", other) == 0
    with Server(folder := small_folder(tmp_path / "data", "otter"), page=True) as server:
        ask(server, "chat/send", id=1, revision=0, text=ENDLESS)
        refused = server.http.post("/ui/backup/restore_file?name=cut.zip", content=b"PK")
        assert "cut.zip" in refused.json()["error"]["message"] and ask(server, "chat/view", id=1)["writing"]
        ask(server, "backup/restore_file", (tmp_path / "other.zip").read_bytes(), name="other.zip")
        assert [each["title"] for each in ask(server, "chat/listed", words="word")["found"]] == ["heron"]
        (again := tmp_path / "again.zip").write_bytes(server.http.get("/ui/backup/export").content)
    state = state_of(folder)
    assert state["messages"] == state_of(other)["messages"] and "heron" not in str(state["preferences"])
    assert {name for name in state if "." in name} == {"presets/heron.yaml", "extensions/otter/script.py"}
    assert tiller("restore", again, tmp_path / "third") == 0 and state_of(tmp_path / "third") == state


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("work", ["backup", "restore", "upgrade"])
@pytest.mark.slow
def test_a_kill_at_any_moment_leaves_the_old_state_or_the_new(tmp_path, backup, work):
    old_folder(tmp_path / "before")
    as_released = digest_of(state_of(old_folder(tmp_path / "released")))
    if work == "upgrade":
        open_database(DataFolder(tmp_path / "released")).close()
        allowed = [[digest_of(state_of(tmp_path / "released")), as_released]]
    else:
        old, other = (
            digest_of(state_of(each)) for each in (small_folder(tmp_path / "before", "a"), tmp_path / "other")
        )
        allowed = [[old, other], [old, old]] if work == "backup" else [[old], [other, old]]
    command = [sys.executable, "-m", "tests.support.killing", work, tmp_path]
    lines = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    states = [trial["state"] for trial in map(json.loads, lines) if trial["was_killed"]]
    assert len(states) >= MOMENTS and {tuple(each) for each in states} == {tuple(each) for each in allowed}
