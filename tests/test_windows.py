"""Tiller on Windows' Python: the native one, or elsewhere the one that .ci/set-up-wine installs under Wine."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from benchmarks.support.cards import ORLA, png_card
from benchmarks.support.scripted import script
from modules.data_folder.folder import DataFolder
from modules.data_folder.opening import open_database
from modules.data_folder.snapshots import list_snapshots
from modules.setup.bundle import update_bundle
from modules.store.notebooks import Notebooks
from tests.support.folders import state_of
from tests.support.pages import ask
from tests.support.requirements import lacking
from tests.support.servers import ROOT, Server, wait_until

pytestmark = pytest.mark.slow

SCRIPTED = ("-m", "benchmarks.support.scripted_server")


@pytest.fixture(scope="module")
def python():
    if sys.platform == "win32":
        return sys.executable
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    installed = Path(os.environ.get("TILLER_WINE_FOLDER") or cache / "tiller/wine")
    if not (shutil.which("wine") and (installed / "ready").exists()):
        lacking("Windows' Python under Wine: .ci/set-up-wine")
    update_bundle()  # The server under Wine then finds it built.
    return ROOT / ".ci/windows-python"


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "Мои истории 物語").mkdir()
    return path


def run(python, *arguments):
    result = subprocess.run([python, *arguments], cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True, timeout=600)
    assert result.returncode == 0, (result.stdout + result.stderr).decode(errors="replace")
    return result.stdout.decode()


class WindowsServer(Server):
    def __init__(self, python, program, folder, *flags, page=False):
        command = (python, "-m", "tests.support.windows_console", *program)
        super().__init__(folder, *flags, command=command, page=page, stdin=subprocess.PIPE)

    def __exit__(self, *failure):
        self.process.stdin.close()
        self.process.wait(120)
        super().__exit__(*failure)

    def stop(self, how):
        """Returns the exit status, once the server's child processes have ended too."""
        self.process.stdin.write(f"{how}\n".encode())
        self.process.stdin.close()
        self.process.wait(240)
        ending = json.loads(self.log.splitlines()[-1])
        assert ending["children"] and not ending["survivors"] and "Traceback" not in self.log, self.log
        return ending["status"]


def database_alone(folder):
    """Copies tiller.db, without its write-ahead log, into a data folder of its own."""
    (alone := folder.with_name("alone")).mkdir()
    shutil.copy(folder / "tiller.db", alone)
    return alone


def test_a_server_streams_stores_imports_backs_up_and_stops(python, folder, gguf_file):
    (folder / "models").mkdir()
    shutil.copy(gguf_file, folder / "models")
    flags = ("--model", gguf_file.name, "--device", "cpu")
    with WindowsServer(python, ["server.py"], folder, *flags, page=True) as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        events = server.events("/v1/chat/completions", messages=question, temperature=0, max_tokens=16)
        assert "Paris" in "".join(event["choices"][0]["delta"].get("content") or "" for event in events)

        character = ask(server, "character/import_file", png_card(ORLA), name="Орла.png")["id"]
        chat = ask(server, "chat/begin", character=character)
        for name, value in (("max_tokens", 12), ("temperature", 0)):
            ask(server, "settings/change", id=chat, name=name, value=value)
        ask(server, "chat/send", id=chat, revision=ask(server, "chat/view", id=chat)["revision"], text="Привет, Orla!")
        wait_until(lambda: not ask(server, "chat/view", id=chat)["writing"], 240)
        greeting, sent, reply = (each["text"] for each in ask(server, "chat/view", id=chat)["messages"])
        assert (greeting, sent) == ("Mind the step.", "Привет, Orla!") and reply

        (downloaded := folder.with_name("downloaded.zip")).write_bytes(server.http.get("/ui/backup/export").content)
        backup = folder.with_name("копия 1.zip")
        assert backup.name in run(python, "server.py", "backup", backup, "--data-dir", folder)
        assert server.stop("ctrl-c") == 0

    stored = state_of(database_alone(folder))
    assert len(stored["messages"]) == 3 and "Orla" in str(stored["characters"])
    run(python, "server.py", "restore", backup, "--data-dir", restored := folder.with_name("ξανά"))
    with zipfile.ZipFile(downloaded) as packed:
        packed.extract("tiller.db", unpacked := folder.with_name("unpacked"))
    assert state_of(restored) == state_of(unpacked) == stored


@pytest.mark.parametrize("how", ["close", "ctrl-break"])
def test_closing_the_console_or_ctrl_break_stops_it_cleanly(python, folder, how):
    with WindowsServer(python, SCRIPTED, folder, page=True) as server:
        wait_until(lambda: list_snapshots(DataFolder(folder)), 120)
        ask(server, "notebook/import_file", b"A whole novel.", name="novel.txt")
        server.stop(how)
        assert how == "close" or "worker" not in server.log  # A closing console ends the worker first.
    assert not (folder / "tiller.db-wal").exists()
    for copy in (database_alone(folder), list_snapshots(DataFolder(folder))[0].path):
        with closing(open_database(DataFolder(copy))) as database:
            assert Notebooks(database).all_texts() == ["A whole novel."]


def test_a_worker_that_hangs_ends_with_its_killed_server(python, folder):
    with WindowsServer(python, SCRIPTED, folder) as server:
        next(events := server.events(prompt=script("a", fault="hang"), speculate="off"))
        assert server.stop("kill") != 0
        events.close()


@pytest.mark.skipif(sys.platform == "win32", reason="they run by themselves")
def test_the_tests_of_what_differs_between_systems_pass(python):
    closed_pipe = "tests/cli/test_command_line.py::test_a_closed_pipe_ends_it_quietly"
    output = run(
        python,
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        "tests/test_portability.py",
        "tests/test_windows_only.py",
        closed_pipe,
    )
    assert "skipped" not in output
