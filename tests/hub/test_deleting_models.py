"""Tiller deletes what it has downloaded, and nothing else."""

import os
import shutil
import subprocess
import sys
import time

import huggingface_hub
import pytest
from filelock import FileLock
from playwright.sync_api import expect

from benchmarks.support.scripted import write_folder
from modules.hub.disk_space import PART_KEPT_FOR, remove_abandoned_downloads
from modules.hub.receipts import Receipts
from tests.support.mock_hub import mock_hub
from tests.support.pages import ask
from tests.support.servers import ROOT, Server, wait_until


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with mock_hub() as hub:
        hub.cache = tmp_path_factory.mktemp("hub")
        hub.environment |= {"HF_HUB_CACHE": str(hub.cache)}
        yield hub


@pytest.fixture(scope="module")
def server(hub, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("deleting"), page=True, env=hub.environment) as server:
        server.models = server.folder / "models"
        yield server


def download(server, *names):
    for name in names:
        ask(server, "model/download", name=name)
        assert "Downloaded" in wait_until(lambda: ask(server, "model/status")["download"]["outcome"])


def deletable(server):
    return {each["name"] for each in ask(server, "model/listed") if each["can_delete"]}


def refusal(server, name):
    assert name not in deletable(server)
    return server.http.post("/ui/model/delete", json={"name": name}).json()["error"]["message"]


def files_in(folder):
    return {path.name for path in folder.rglob("[!.]*") if not path.is_dir()}


def test_the_tab_shows_sizes_and_deletes_after_a_confirmation(new_tab, server):
    write_folder(server.models / "my-own")
    os.truncate(next((server.models / "my-own").glob("*.safetensors")), 2_400_000_000)
    download(server, "a/model/q8.gguf", "a/model:Q4_K_M")
    tab = new_tab(server)
    tab.open("Model")
    rows = tab.page.locator("#model .model")
    expect(rows.filter(has_text="my-own")).to_have_text("my-own2.4 GB")
    expect(rows.filter(has_text="my-own").get_by_role("button")).to_have_count(0)
    expect(rows.filter(has_text="q8.gguf")).to_contain_text("8 MB")
    tab.press("Delete a/model/q8.gguf", "Cancel", "Delete a/model/big/m-Q4_K_M-00001-of-00002.gguf", "Delete model")
    expect(rows.filter(has_text="Q4_K_M")).to_have_count(0)
    assert files_in(server.models / "a") == {"q8.gguf", "mmproj-q8.gguf"}
    tab.press("Delete a/model/q8.gguf", "Delete model")
    expect(rows.filter(has_text="q8.gguf")).to_have_count(0)
    assert not (server.models / "a").exists()


def test_the_users_files_links_and_the_loaded_model_stay(server, tmp_path):
    download(server, "b/model/q4.gguf", "b/model/q8.gguf", "c/model/q8.gguf", "d/model/q8.gguf", "whole/model")
    shutil.copytree(server.models / "b", server.models / "copy")
    (server.models / "link.gguf").symlink_to(server.models / "b/model/q8.gguf")
    (server.models / "c").rename(tmp_path / "moved")
    (server.models / "c").symlink_to(tmp_path / "moved")
    (server.models / "d/model/q8.gguf").write_bytes(b"replaced by the user")
    for name in ("copy/model/q8.gguf", "link.gguf", "c/model/q8.gguf", "d/model/q8.gguf"):
        assert "not downloaded by Tiller" in refusal(server, name)
    assert "choose one" in refusal(server, "../models/b/model/q8.gguf")

    ask(server, "model/load", name="link.gguf", options={})
    assert "in use" in refusal(server, "b/model/q8.gguf")
    ask(server, "model/unload")
    shutil.copy(server.models / "b/model/q8.gguf", server.models / "b/model/mine.gguf")
    (server.models / "whole_model/notes.txt").write_text("mine")
    for name in ("b/model/q4.gguf", "b/model/q8.gguf", "whole_model"):
        ask(server, "model/delete", name=name)
    assert files_in(server.models / "b") == {"mine.gguf", "mmproj-q8.gguf"}  # the user's model uses that projector
    assert files_in(server.models / "whole_model") == {"notes.txt"}


def test_a_model_stays_while_a_download_beside_it_runs(server, hub):
    download(server, "e/model/q4.gguf")
    hub.faults.append("stall")
    ask(server, "model/download", name="e/model/q8.gguf")
    wait_until((server.models / "e/model/q8.gguf.part").exists)
    assert "in use" in refusal(server, "e/model/q4.gguf")
    ask(server, "model/cancel_download")
    wait_until(lambda: "e/model/q4.gguf" in deletable(server))


def test_in_the_hugging_face_cache_other_apps_files_stay(server, hub):
    program = """
from huggingface_hub import hf_hub_download
from modules.hub.locating import locate
hf_hub_download("x/model", "q8.gguf", revision="v2")
for name in ("x/model/q4.gguf", "y/model/q4.gguf", "z/model/q4.gguf", "whole/model"):
    locate(name)
hf_hub_download("y/model", "q4.gguf", revision="v2")
"""
    subprocess.run([sys.executable, "-c", program], env=hub.environment, cwd=ROOT, check=True)
    # The mock's files are alike, so x's blob is the other app's, and y's is Tiller's but needed by the other app.
    for name in ("x/model@v2/q8.gguf", "x/model/q4.gguf", "y/model@v2/q4.gguf"):
        assert "not downloaded by Tiller" in refusal(server, name)
    for name in ("y/model/q4.gguf", "z/model/q4.gguf", "whole/model"):
        ask(server, "model/delete", name=name)
    cache = huggingface_hub.scan_cache_dir(hub.cache)
    assert {each.repo_id: sorted(each.refs) for each in cache.repos} == {"x/model": ["main", "v2"], "y/model": ["v2"]}
    assert not cache.warnings


def test_an_abandoned_download_is_removed_unless_it_is_recent_running_or_not_tillers(tmp_path):
    def interrupted(name, age):
        receipts = Receipts(tmp_path, folder := tmp_path / name)
        receipts.add_part(part := folder / "model.safetensors.part", folder)
        for file in (folder / "tokenizer.json", part):
            file.write_text("some")
        receipts.add(folder / "tokenizer.json")
        os.utime(part, (time.time() - age,) * 2)

    for name, age in (("old", 2), ("recent", 0.5), ("running", 2), ("shared", 2)):
        interrupted(name, age * PART_KEPT_FOR)
    (browsers := tmp_path / "shared/a browser's.part").touch()
    os.utime(browsers, (0, 0))
    with FileLock(tmp_path / "running/model.safetensors.lock"):
        remove_abandoned_downloads(tmp_path)
    assert not (tmp_path / "old").exists() and files_in(tmp_path / "shared") == {browsers.name}
    assert all({"tokenizer.json", "model.safetensors.part"} <= files_in(tmp_path / n) for n in ("recent", "running"))
