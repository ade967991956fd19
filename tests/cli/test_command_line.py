import csv
import os
import signal
import subprocess
from xml.etree import ElementTree

import pytest

from benchmarks.support.scripted import script
from tests.support.servers import ROOT, SCRIPTED


@pytest.fixture
def start(tmp_path):
    def start(command, *flags):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([*SCRIPTED, command, "--data-dir", tmp_path, *flags], cwd=ROOT, **pipes)

    return start


def test_generate_from_standard_input_with_settings(start, tmp_path):
    process = start(
        "generate",
        "--preset",
        "deterministic",
        "--top-p",
        "0.5",
        "--stop",
        "x",
        "--stop",
        "L",
        "--timings",
        tmp_path / "t.svg",
    )
    output, errors = process.communicate(script("é", "HA", "L", "T").encode("utf-16"), timeout=120)
    assert (output.decode(), process.returncode) == ("éHA", 0) and b"top_p has no effect" in errors
    assert ElementTree.parse(tmp_path / "t.svg").getroot().tag.endswith("svg")


def test_generate_from_a_file_to_a_file(start, tmp_path):
    (tmp_path / "in.txt").write_text(script("a", "b", "c"))
    process = start(
        "generate",
        "--file",
        tmp_path / "in.txt",
        "--output",
        tmp_path / "out.txt",
        "--timings",
        tmp_path / "t.csv",
        "--max_new_tokens",
        "2",
    )
    assert process.communicate(timeout=120)[0] == b"" and (tmp_path / "out.txt").read_text() == "ab"
    assert [row["position"] for row in csv.DictReader((tmp_path / "t.csv").read_text().splitlines())] == ["0", "1"]


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
def test_ctrl_c_flushes_what_was_buffered(start):
    process = start("generate", script("a", loop=True, delay=0.01), "--buffer-tokens", "100", "--speculate", "off")
    assert process.stdout.read(100) == b"a" * 100
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.3)
    process.send_signal(signal.SIGINT)
    rest, errors = process.communicate(timeout=20)
    assert process.returncode == 130 and set(rest) == {ord("a")} and b"Traceback" not in errors


def test_a_closed_pipe_ends_it_quietly(start):
    process = start("generate", script("a", loop=True, delay=0.01), "--speculate", "off")
    process.stdout.read(1)
    process.stdout.close()
    assert process.wait(20) == 0 and b"Error" not in process.stderr.read()


def test_a_bad_setting_is_named(start):
    process = start("generate", "x", "--temperature", "hot")
    assert b"Error: temperature" in process.communicate(timeout=60)[1] and process.returncode == 1


def test_graph_marks_tokens_that_were_right_early(start):
    """A script looks only at how many words came before, so one wrong guess spoils nothing after it."""
    output, _ = start("graph", script("<think>", "b", "c", "red", "a"), "--max-tokens", "4").communicate(timeout=120)
    texts = [node.text for node in ElementTree.fromstring(output).iter() if node.tag.endswith("text")]
    assert texts[1:6] == ["prompt", "<think>", "b", "c", "red"] and "pass 2" in texts
