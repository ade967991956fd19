"""What Windows does differently. tests/test_windows.py runs these under Wine too."""

import stat
import sys
from datetime import datetime

import pytest

from modules import file_system
from modules.chat.template import Template
from modules.cli.event_loop import next_connection
from modules.cli.main import run
from modules.data_folder.folder import DataFolder
from modules.data_folder.snapshots import delete_snapshot, list_snapshots, update_daily_snapshot
from modules.formats import files
from tests.support.coroutines import run_coroutine
from tests.support.folders import files_with, small_folder, state_of
from tests.support.servers import Server


def tiller(command, file, folder):
    return run([command, str(file), "--data-dir", str(folder)])


def test_a_save_waits_for_a_program_that_is_reading_the_file(tmp_path, monkeypatch):
    (path := tmp_path / "preset.yaml").write_text("old")
    with path.open() as reader:
        monkeypatch.setattr(file_system.time, "sleep", lambda _: reader.close())
        files.write_atomically(path, "new")
    assert path.read_text() == "new"


def test_a_snapshot_with_read_only_files_is_deleted_whole(tmp_path):
    """Git marks the files of a cloned extension so."""
    folder = DataFolder(small_folder(tmp_path / "data", "otter"))
    (folder.path / "extensions/otter/script.py").chmod(stat.S_IREAD)
    assert tiller("backup", tmp_path / "a.zip", small_folder(tmp_path / "other", "heron")) == 0
    assert tiller("restore", tmp_path / "a.zip", folder.path) == 0
    assert state_of(folder.path) == state_of(tmp_path / "other")
    delete_snapshot(folder, *list_snapshots(folder))
    assert files_with(folder.path, "otter") == []


def test_a_snapshot_is_read_whatever_its_path(tmp_path):
    folder = DataFolder(small_folder(tmp_path / "100% мои #1", "otter"))
    update_daily_snapshot(folder, datetime.now())
    assert list_snapshots(folder)[0].contents == {"chat": 1}


def test_the_page_has_the_right_media_types_whatever_the_registry_says(tmp_path):
    program = """
import mimetypes, runpy
import gradio  # Its import reads the system's types anew.
for suffix in (".js", ".css"):
    mimetypes.add_type("text/plain", suffix)
runpy.run_module("benchmarks.support.scripted_server", run_name="__main__")
"""
    with Server(tmp_path, command=(sys.executable, "-c", program), page=True) as server:
        for path, media_type in (("main.js", "text/javascript"), ("styles/base.css", "text/css")):
            assert server.http.get(f"/ui/static/{path}").headers["content-type"].startswith(media_type)


def test_a_template_can_write_a_date_without_leading_zeros():
    day, literal = Template("{{ strftime_now('%-j %%-d') }}").render({}).split()
    assert day == str(int(day)) and literal == "%-d"


def test_a_client_that_hangs_up_before_it_is_accepted_costs_only_its_connection():
    (name_deleted := OSError()).winerror = 64
    outcomes = [name_deleted, ConnectionResetError(), "a connection", OSError("the port is closed")]

    async def accept():
        if isinstance(outcome := outcomes.pop(0), OSError):
            raise outcome
        return outcome

    assert run_coroutine(next_connection(accept)) == "a connection"
    with pytest.raises(OSError, match="closed"):
        run_coroutine(next_connection(accept))
