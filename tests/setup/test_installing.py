"""The wheel, installed into an environment of its own outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from modules.setup.record import read_record
from tests.support.clones import bare_clone
from tests.support.servers import MODEL, ROOT, Server
from tests.support.wheel_index import borrow_packages, offline_variables, wheel_index

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """`build` makes an sdist of the clone, and then the wheel from that sdist."""
    clone = bare_clone(tmp_path_factory.mktemp("clone"))
    result = subprocess.run([sys.executable, "-m", "build", clone], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return next(clone.glob("dist/*.whl"))


def install(wheel, tmp_path):
    """Returns the new environment's folders of packages and of programs."""
    venv.create(tmp_path / "env")
    paths = sysconfig.get_paths("venv", {"base": tmp_path / "env", "platbase": tmp_path / "env"})
    packages, scripts = Path(paths["purelib"]), Path(paths["scripts"])
    pip = [sys.executable, "-m", "pip", "--python", next(scripts.glob("python*")), "install", "--no-deps"]
    subprocess.run([*pip, wheel], check=True, capture_output=True)
    return packages, scripts


def test_the_wheel_serves_its_bundle_with_the_licences(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as packed:
        packed.extractall(tmp_path)
    (tmp_path / "data").mkdir()
    shutil.copytree(ROOT / "benchmarks", tmp_path / "tiller/benchmarks")  # They have the scripted server.
    with Server(tmp_path / "data", page=True, cwd=tmp_path / "tiller", waits=False) as server:
        notices, _, code = server.http.get("/ui/static/vendor/codemirror.js").text.partition("\n*/\n")
        assert "Building" not in server.log
    assert "as EditorView" in code and "@codemirror/view 6." in notices and "Marijn Haverbeke" in notices
    assert "Permission is hereby granted" in notices and "esbuild" not in notices


def test_the_installed_command_runs_the_main_job(wheel, tmp_path):
    packages, scripts = install(wheel, tmp_path)
    assert sorted(path.name.partition("-")[0] for path in packages.iterdir()) == ["tiller", "tiller"]
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # instead of installing torch again
    before = set(packages.rglob("*"))
    with Server(
        tmp_path, "--model", MODEL, "--extensions", "loop_guard", command=[scripts / "tiller"], page=True, cwd=tmp_path
    ) as server:
        assert "Paris" in server.text(
            "The capital of France is", preset="Deterministic", loop_guard="end", max_tokens=8
        )
        assert len(server.http.post("/ui/character/listed").json()) == 2
        assert all(
            server.http.get(path).status_code == 200
            for path in ("/", "/ui/static/main.js", "/ui/static/styles/base.css")
        )
    assert set(packages.rglob("*")) == before


@pytest.mark.skipif(sys.platform != "linux", reason="it borrows packages through links, and hides the GPU by the path")
def test_the_installed_command_installs_llama_cpp(wheel, tmp_path, llama_cpp):
    packages, scripts = install(wheel, tmp_path)
    borrow_packages(packages, tmp_path / "borrowed")
    with wheel_index(tmp_path / "index", "cpu") as (index, _):
        variables = offline_variables(index, scripts)
        result = subprocess.run([scripts / "tiller", "install"], env=variables, cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr
    assert read_record(tmp_path / "env").build == "cpu" and (packages / "llama_cpp").is_dir()
