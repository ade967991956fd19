"""The report that people paste."""

import os
import subprocess

import pytest

from tests.support.servers import REAL

pytestmark = pytest.mark.slow


def doctor(tmp_path, **variables):
    """As a user named Ottilie, whose files of the moment lie in a folder that has her name."""
    (temporary := tmp_path / "Ottilie").mkdir()
    environment = os.environ | {"LOGNAME": "ottilie", "TMPDIR": str(temporary), "HF_TOKEN": "hf_secret"} | variables
    done = subprocess.run([*REAL, "doctor"], env=environment, capture_output=True, text=True)
    assert "ottilie" not in (done.stdout + done.stderr).lower() and "hf_secret" not in done.stdout + done.stderr
    return done.returncode, done.stdout


def test_each_back_end_is_compared_with_the_first(tmp_path, llama_cpp):
    status, report = doctor(tmp_path)
    trials = report.partition("Tried on")[2].splitlines()[1:-1]
    assert status == 0 and "Threads: " in report and "llama-cpp-python 0.3" in report, report
    assert all(line.startswith("  ok ") for line in trials) and trials[0].endswith("the reference")
    assert any("llama.cpp; results" in line for line in trials) and any("int8" in line for line in trials)


def test_a_broken_back_end_fails_alone_and_its_error_names_nobody(tmp_path):
    (package := tmp_path / "site/llama_cpp").mkdir(parents=True)
    (package / "__init__.py").write_text("raise OSError('/Users/Ottilie/libllama.so is damaged')")
    status, report = doctor(tmp_path, PYTHONPATH=str(package.parent))
    assert status == 1 and report.count("FAILED") == 1 and "/Users/USER/libllama.so is damaged" in report, report
