"""start.py and the launcher for macOS, in a copy of the project. Small scripts stand in for other programs."""

import ast
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from modules.loaders.diagnostics import tiny_model
from modules.setup import requirements
from modules.setup.environment import Environment
from modules.setup.record import Failure, read_record
from tests.support.clones import bare_clone
from tests.support.servers import ROOT
from tests.support.wheel_index import borrow_packages, offline_variables, wheel_index

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the stand-ins are shell scripts")]
PYTHON = Path(sys.executable).resolve()


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def clone(tmp_path):
    (tmp_path / "bin").mkdir()
    return bare_clone(tmp_path / "Мои модели 模型")


def run(clone, *command, index="none"):
    variables = offline_variables(index, clone.parent / "bin")
    return subprocess.run(command, env=variables, cwd=clone.parent, capture_output=True, text=True)


def test_without_a_compiler_it_ends_in_a_reply_through_llama_cpp(clone, tmp_path, llama_cpp):
    environment = clone / ".venv"
    venv.create(environment, symlinks=True)
    borrow_packages(Path(sysconfig.get_path("purelib", "venv", {"base": environment})), tmp_path / "borrowed")
    (environment / "bin/pip").touch()
    Environment(environment).stamp("installed-app", requirements.PINS.read_bytes(), []).touch()
    # This card is too old for CUDA, so Vulkan's wheel is tried first if the loader is there. The index lacks it.
    script(tmp_path / "bin/nvidia-smi", "echo 0, GPU-0, Old card, 470.1, 3.5, 2048, 2048")
    model = tiny_model.write_gguf(tmp_path / "tiny.gguf")
    command = (PYTHON, clone / "start.py", "generate", "ab", "--model", model.name, "--loader", "gguf")
    command += ("--data-dir", "data", "--max-tokens", "8", "--top-k", "1")
    with wheel_index(tmp_path / "index", "cpu") as (index, asked):
        first = run(clone, *command, index=index)
        assert first.returncode == 0 and first.stdout and "Getting llama.cpp for CPU" in first.stderr, first.stderr
        record = read_record(environment)
        assert record.build == "cpu" and set(record.failures) <= {Failure("vulkan", "the index has no such wheel")}
        asked.clear()
        second = run(clone, *command, index=index)
        assert second.stdout == first.stdout and asked == []


def test_it_parses_on_python_3_8():
    ast.parse((ROOT / "start.py").read_text(encoding="utf-8"), feature_version=(3, 8))


def test_a_bad_environment_is_made_anew_but_a_strangers_folder_is_left(clone):
    script(clone / ".venv/bin/python", "exit 1")
    refused = run(clone, PYTHON, clone / "start.py", "install", "--help")
    assert "Move it away" in refused.stderr and (clone / ".venv/bin/python").read_text().endswith("exit 1\n")
    (clone / ".venv/pyvenv.cfg").touch()
    (clone / ".venv/installed-app-0").touch()
    assert "usage: python start.py install" in run(clone, PYTHON, clone / "start.py", "install", "--help").stdout
    assert not (clone / ".venv/installed-app-0").exists()


@pytest.mark.parametrize("source", ["path", "uv", None])
def test_on_an_unsupported_python_another_is_found_fetched_or_named(clone, tmp_path, source):
    # The copy supports only versions that do not exist, apart from the stand-ins, which pass every check.
    text = (clone / "start.py").read_text(encoding="utf-8")
    versions = next(line for line in text.splitlines() if line.startswith("VERSIONS = "))
    (clone / "start.py").write_text(text.replace(versions, 'VERSIONS = ("3.99", "3.98")'), encoding="utf-8")
    script(tmp_path / "made/bin/python", '[ "$2" = modules.setup ] && echo "set up: $3"; exit 0')
    (tmp_path / "made/bin/pip").touch()
    make = f"{shutil.which('cp')} -r '{tmp_path}/made' '{clone}/.venv'"
    if source == "path":
        script(tmp_path / "bin/python3.98", f'[ "$2" = venv ] && {make}; exit 0')
    if source == "uv":
        script(tmp_path / "bin/uv", f'[ "$1 $5" = "venv cpython-3.99" ] && {make}')
    result = run(clone, PYTHON, clone / "start.py", "install")
    if source:
        assert (result.returncode, result.stdout) == (0, "set up: install\n"), result.stderr
    else:
        assert result.returncode == 1 and "Install Python 3.99 from" in result.stderr


def test_a_missing_extra_is_installed_once_and_the_server_started_again(clone):
    script(clone / ".venv/bin/python", 'case "$1" in -m) echo "$3 $4";; */server.py) echo server; exit 84;; esac')
    (clone / ".venv/bin/pip").touch()
    result = run(clone, PYTHON, clone / "start.py", "--api")
    assert result.stdout.splitlines() == ["before-start --api", "server", "after-exit 84", "server"]
    assert result.returncode == 84


def test_the_launcher_for_macos_passes_its_arguments_on(clone, tmp_path):
    (tmp_path / "bin/dirname").symlink_to(shutil.which("dirname"))
    (tmp_path / "bin/python3").symlink_to(PYTHON)
    (clone / "start.py").write_text("import sys; print(sys.argv[1:])")
    assert run(clone, clone / "start_macos.command", "--model", "a b").stdout == "['--model', 'a b']\n"
