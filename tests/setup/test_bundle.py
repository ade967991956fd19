"""When a clone builds the page's bundle. Each test has a copy of the project, and no network."""

import json
import shutil
import subprocess
import sys

import pytest

from modules.setup.bundle import BUNDLE, update_bundle
from tests.support.clones import bare_clone
from tests.support.servers import ROOT, SCRIPTED, Server
from tests.support.wheel_index import offline_variables

pytestmark = pytest.mark.slow
PREPARE = (sys.executable, "-c", "from modules.setup.bundle import prepare_page; prepare_page()")


@pytest.fixture
def clone(tmp_path):
    return bare_clone(tmp_path / "Мои модели 模型")


@pytest.fixture
def built(clone):
    update_bundle()
    shutil.copy(BUNDLE, clone / BUNDLE.relative_to(ROOT))
    return clone


def offline(clone):
    # An npm that is installed as a Python package must not find its packages either.
    return offline_variables("none", clone) | {"npm_config_offline": "true", "npm_config_cache": str(clone / "cache")}


def run(clone, *command):
    return subprocess.run(command, cwd=clone, env=offline(clone), capture_output=True, text=True, timeout=120)


def test_the_lock_file_names_no_registry_and_has_a_hash_of_each_package():
    packages = json.loads((ROOT / "package-lock.json").read_bytes())["packages"]
    assert [name for name, each in packages.items() if name and ("resolved" in each or "integrity" not in each)] == []
    assert {f"node_modules/@esbuild/{system}" for system in ("win32-x64", "darwin-arm64")} <= set(packages)


def test_a_current_bundle_needs_no_network(built):
    result = run(built, *PREPARE)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("source", ["package-lock.json", "modules/ui/codemirror.js"])
def test_a_changed_source_is_built_again_and_a_failure_keeps_the_older_bundle(built, source):
    with (built / source).open("a") as file:
        file.write("\n")
    result = run(built, *PREPARE)
    assert result.returncode == 0 and "Building" in result.stderr and "uses the older one" in result.stderr
    assert (built / BUNDLE.relative_to(ROOT)).read_bytes() == BUNDLE.read_bytes()


def test_without_a_bundle_the_page_says_what_to_run_and_the_api_works(clone, tmp_path):
    result = run(clone, *SCRIPTED, "--data-dir", tmp_path, "--listen-port", "0", "--no-browser")
    assert result.returncode == 1 and "Run `python start.py`" in result.stderr and "Traceback" not in result.stderr
    with Server(tmp_path, cwd=clone, env=offline(clone)) as server:
        assert server.http.get("/v1/models").status_code == 200 and "Building" not in server.log
