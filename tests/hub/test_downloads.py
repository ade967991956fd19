"""Downloads from a stand-in hub, as the command line and the page make them."""

import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest

from modules.hub.disk_space import delete_model, receipts_for
from modules.hub.locating import local_models, locate
from modules.hub.repositories import HubName
from modules.workspace.download_process import DownloadProcess
from tests.support.mock_hub import content_of, mock_hub
from tests.support.servers import MODEL, ROOT, wait_until

LOCATE = """
import sys
from modules.hub.locating import LoadError, locate
for name in sys.argv[2:]:
    try:
        print(locate(name, sys.argv[1]))
    except LoadError as error:
        print(error)
"""
# A store in a folder stays locked for as long as the process that wrote to it lives.
XET_UPLOAD = """
import sys, hf_xet
with hf_xet.XetSession().new_upload_commit(endpoint=sys.argv[1]) as commit:
    upload = commit.start_upload_bytes(sys.stdin.buffer.read())
print(upload.result().xet_info.hash)
"""
CHUNK = huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The library reads the environment when it is imported, so every download runs in another process."""
    with mock_hub() as hub:
        hub.cache, hub.models = tmp_path / "cache", tmp_path / "models"
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(hub.cache))
        yield hub


def locating(hub, *names):
    command = [sys.executable, "-c", LOCATE, hub.models, *names]
    return subprocess.Popen(command, cwd=ROOT, text=True, stdout=subprocess.PIPE)


def located(hub, *names):
    return locating(hub, *names).communicate()[0].splitlines()


def from_the_page(hub, name):
    download = DownloadProcess(HubName.parse(name), hub.models)
    wait_until(lambda: download.outcome, 60)
    return download


def stored(*folders):
    """The contents of all large files, without links to them."""
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]
    return [file.read_bytes() for file in files if file.stat().st_size > 100_000]


def test_what_the_hub_refuses_is_explained_and_a_downloaded_model_needs_no_hub(hub, monkeypatch):
    gated, unknown, missing, huge = located(hub, "a/gated", "a/unknown", "a/model:Q2_K", "huge/model:F32")
    assert "Accept its terms" in gated and "no folder, file or Hugging Face model named a/unknown" in unknown
    assert "has no Q2_K" in missing and "q4.gguf" in missing and "needs 10000.0 GB" in huge and not hub.starts
    monkeypatch.setenv("HF_HUB_CACHE", huggingface_hub.constants.HF_HUB_CACHE)
    assert [str(locate(MODEL))] == located(hub, MODEL)


@pytest.mark.parametrize("lists_only_names", [False, True])
def test_a_killed_download_resumes_leaves_no_pieces_and_starts_offline(hub, lists_only_names):
    hub.faults, hub.lists_only_names = ["stall"], lists_only_names
    with locating(hub, "large/model:q4_k_m") as interrupted:
        wait_until(lambda: any(piece.stat().st_size == CHUNK for piece in hub.cache.rglob("*.part")), 60)
        interrupted.kill()
    path, tagged = located(hub, "large/model:q4_k_m", "large/model@v2/q8.gguf")
    assert hub.starts == [0, CHUNK] and path.endswith("00001-of-00002.gguf") and "2222" in tagged
    assert [blob.read_bytes() for blob in hub.cache.glob("*/blobs/*")] == [content_of("/large")]
    assert not huggingface_hub.scan_cache_dir(hub.cache).warnings
    hub.shutdown()
    hub.server_close()
    assert located(hub, "large/model", "large/model:Q4_K_M", "large/model@v2") == [path, path, tagged]


def test_cancel_ends_a_stalled_download_and_the_next_one_resumes(hub):
    hub.faults, hub.files = ["stall"], ["m.gguf"]
    download = DownloadProcess(HubName("large/model"), hub.models)
    wait_until(lambda: download.progress[:2] == (CHUNK, len(content_of("/large"))), 60)
    wait_until(lambda: (hub.models / "large/model/m.gguf.part").stat().st_size == CHUNK)
    download.cancel()
    assert "Cancelled" in wait_until(lambda: download.outcome, 5) and local_models(hub.models) == []
    assert from_the_page(hub, "large/model").model == "large/model/m.gguf"
    assert hub.starts == [0, CHUNK] and stored(hub.models) == [content_of("/large")]


def test_a_broken_connection_is_tried_again_and_a_failure_keeps_what_came(hub):
    hub.faults, hub.files = ["drop", "refuse"], ["m.gguf"]
    assert "could not be downloaded" in from_the_page(hub, "large/model").outcome and hub.starts == [0, CHUNK]
    hub.faults = ["drop"]
    assert from_the_page(hub, "large/model").model and hub.starts == [0, CHUNK, CHUNK, CHUNK]
    assert stored(hub.models) == [content_of("/large")]


def test_a_damaged_file_is_not_kept_and_the_users_own_is_not_written_over(hub):
    hub.faults, hub.files = ["damage"], ["m.gguf"]
    assert "arrived damaged" in from_the_page(hub, "a/model").outcome and stored(hub.models) == []
    (mine := hub.models / "a/model/m.gguf").write_text("mine")
    assert "is another file" in from_the_page(hub, "a/model").outcome and mine.read_text() == "mine"


@pytest.mark.parametrize("has_the_file", [True, False])
def test_xet_is_used_and_http_stands_in_when_it_fails(hub, tmp_path, monkeypatch, has_the_file):
    settings = {"HF_HUB_DISABLE_XET": "0", "HF_XET_CACHE": str(tmp_path / "xet"), "HF_XET_TELEMETRY_ENABLED": "0"}
    for key, value in settings.items():
        monkeypatch.setenv(key, value)
    hub.files, hub.xet_store = ["m.gguf"], f"local://{tmp_path / 'store'}"
    digest = subprocess.check_output([sys.executable, "-c", XET_UPLOAD, hub.xet_store], input=content_of("/a"))
    hub.xet_hash = digest.decode().strip() if has_the_file else "1" * 64
    assert from_the_page(hub, "a/model").model and stored(hub.models) == [content_of("/a")]
    assert hub.starts == ([] if has_the_file else [0])


def test_without_symbolic_links_a_model_is_stored_once_and_can_be_deleted(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", "1")
    hub.files = ["q4.gguf"]
    [path] = map(Path, located(hub, "a/model/q4.gguf"))
    assert not path.is_symlink() and stored(hub.cache) == [content_of("/a")]
    delete_model(path, receipts_for(path, [hub.cache]))
    assert not list(hub.cache.glob("models--*"))


def test_the_page_and_the_command_line_find_each_others_downloads(hub):
    hub.files = ["q4.gguf", "q8.gguf"]
    located(hub, "a/model:q4")
    assert from_the_page(hub, "a/model:q4").model == "a/model/q4.gguf" and not hub.models.exists()
    assert [from_the_page(hub, name).model for name in ("b/model:q4", "whole/model")] == [
        "b/model/q4.gguf",
        "whole_model",
    ]
    hub.shutdown()
    hub.server_close()
    assert located(hub, "b/model:Q4", "whole/model") == [
        str(hub.models / n) for n in ("b/model/q4.gguf", "whole_model")
    ]
    assert stored(hub.models / "b", hub.cache) == [content_of("/b"), content_of("/a")]


def test_no_name_in_a_repository_leads_out_of_its_folder(hub):
    hub.files = ["..\\..\\..\\m.gguf"]
    assert from_the_page(hub, "a/model").model == "a/model/m.gguf" and os.listdir(hub.models) == ["a"]
