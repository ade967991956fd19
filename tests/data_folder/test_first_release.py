"""A data folder as release 34631d1 left it, in today's server. Never change the files in tests/formats."""

import shutil
import sqlite3
from contextlib import closing

from benchmarks.support.scripted import script
from tests.support.pages import ask
from tests.support.servers import ROOT, Server, wait_until

FORMATS = ROOT / "tests/formats"


def test_its_chats_preset_export_and_extension_open_and_run(tmp_path):
    with closing(sqlite3.connect(tmp_path / "tiller.db")) as database:
        database.executescript((FORMATS / "database-1.sql").read_text(encoding="utf-8"))
    for name, place in (("preset-1.yaml", "presets/Old.yaml"), ("extension-1.py", "extensions/old/script.py")):
        (tmp_path / place).parent.mkdir(parents=True)
        shutil.copy(FORMATS / name, tmp_path / place)
    with Server(tmp_path, "--extensions", "old", page=True) as server:
        reply = server.complete(script(rows=[{"red": 0.9, "c": 0.1}]), preset="Old", avoid_letter="r")
        assert reply["choices"][0]["text"] == "c" and reply["settings"].keys() > {"seed", "avoid_letter"}
        assert server.text("x", shout=True, regex="ab") == "AB"
        assert server.http.get("/extensions/old/hello").json() == {"hello": "world"}
        ask(server, "chat/import_file", (FORMATS / "chat-1.json").read_bytes(), name="old.json")
        chats = [each["id"] for each in ask(server, "chat/listed")["found"]]
        assert len(chats) == 2
        for chat in chats:
            before = ask(server, "chat/view", id=chat)
            ask(server, "chat/send", id=chat, revision=before["revision"], text=script("a", "b"))
            wait_until(lambda chat=chat: ask(server, "chat/view", id=chat)["messages"][-1]["text"] == "ab")
            assert ask(server, "chat/view", id=chat)["messages"][:-2] == before["messages"] != []
