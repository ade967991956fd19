"""The wheel, installed into an environment of its own outside the checkout."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.support.servers import MODEL, ROOT, Server


def test_the_installed_command_runs_the_main_job(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True, capture_output=True
    )
    venv.create(tmp_path / "env")
    paths = sysconfig.get_paths("venv", {"base": tmp_path / "env", "platbase": tmp_path / "env"})
    packages, scripts = Path(paths["purelib"]), Path(paths["scripts"])
    pip = [sys.executable, "-m", "pip", "--python", next(scripts.glob("python*")), "install", "--no-deps"]
    subprocess.run([*pip, next(tmp_path.glob("*.whl"))], check=True, capture_output=True)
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
