"""Workers that die or hang, models that are switched, servers that are stopped."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from benchmarks.support.scripted import script, write_folder
from tests.support.servers import ROOT, SCRIPTED, Server, wait_until

pytestmark = pytest.mark.slow

ENDLESS = {"prompt": script("a", loop=True, delay=0.02), "speculate": "off"}


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_dead_worker_costs_only_its_running_requests(tmp_path):
    with Server(tmp_path, "--parallel", 1) as server, ThreadPoolExecutor() as pool:
        running = server.events(**ENDLESS)
        next(running)
        waiting = pool.submit(server.text, script("red"))
        wait_until(lambda: server.metric("waiting_requests") == 1)
        server.worker.kill()
        assert "worker stopped" in list(running)[-1]["error"]["message"]
        assert waiting.result() == "red"


def test_hangs_and_repeated_crashes(tmp_path):
    with Server(tmp_path, "--hang-timeout", 2) as server:

        def message(fault, *words):
            return server.http.post(
                "/v1/completions", json={"prompt": script(*words, fault=fault), "speculate": "off"}
            ).json()["error"]["message"]

        assert "did not answer for 2 seconds" in message("hang", "a")
        assert "exited with code 3" in message("exit")  # it is tried twice, and kills two workers
        assert "stopped 4 times" in message("exit", "a")
        assert server.http.get("/health").json() == {"status": "failed"}
        assert "load the model again" in message("exit")


def test_health_says_when_the_model_is_ready(tmp_path):
    with Server(tmp_path, "--model", "slow", waits=False) as server:
        assert server.http.get("/health").status_code == 503
        (tmp_path / "go on").touch()
        server.wait_for_model()


def test_nan_logits_end_a_stream_with_a_message(scripted):
    *pieces, last = scripted.events(prompt=script("a", "b", fault="nan"))
    assert "".join(piece["choices"][0]["text"] for piece in pieces) == "ab" and "NaN" in last["error"]["message"]


def test_switching_and_unloading(tmp_path):
    for name in ("other", "broken", "cut"):
        write_folder(tmp_path / "models" / name)
    os.truncate(tmp_path / "models/cut/model.safetensors", 20)
    with Server(tmp_path) as server:

        def load(name, **arguments):
            return server.http.post("/v1/internal/model/load", json={"model_name": name, "args": arguments})

        running, worker = server.events(**ENDLESS), server.worker
        next(running)
        assert load("../other").json()["error"]["param"] == "model_name"
        assert load("other", n_ctx=99).json() == "OK" and is_gone(worker)
        assert "switched" in list(running)[-1]["error"]["message"]
        assert server.http.get("/v1/internal/model/info").json()["context_size"] == 99
        worker = server.worker
        assert "truncated" in load("cut").text and server.worker == worker
        assert "broken on purpose" in load("broken").text and server.complete(script("a"))["model"] == "other"
        ignored = load("other", n_ctxx=99, threads=1, n_ctx=99).json()["ignored_settings"]
        assert [(each["setting"], each["reason"]) for each in ignored] == [
            ("n_ctxx", "unknown"),
            ("threads", "unsupported"),
        ]
        server.http.post("/v1/internal/model/unload")
        assert server.http.post("/v1/completions", json={"prompt": "x"}).status_code == 503


def test_a_start_that_fails_says_why(scripted, tmp_path):
    for flags, words in (
        (["--listen-port", scripted.port], "is in use"),
        (["--listen-port", 0, "--model", "broken"], "broken on purpose"),
        (["--listen-port", 0, "--extensions", "loop_gard"], "did you mean loop_guard"),
    ):
        command = [*SCRIPTED, "--nowebui", "--data-dir", tmp_path, *map(str, flags)]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
        assert result.returncode == 1 and words in result.stderr and "Traceback" not in result.stderr


def test_sigterm_drains(tmp_path):
    with Server(tmp_path) as server:
        events, worker = server.events(**ENDLESS, max_tokens=80), server.worker
        first = next(events)
        server.process.terminate()
        assert "".join(event["choices"][0]["text"] for event in (first, *events)) == "a" * 80
        assert server.process.wait(20) == 0 and is_gone(worker)


@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGINT"])
def test_no_worker_outlives_its_server(tmp_path, signal_name):
    with Server(tmp_path) as server:
        events, worker = server.events(prompt=script("a", fault="hang"), speculate="off"), server.worker
        next(events)
        server.process.send_signal(getattr(signal, signal_name))
        wait_until(lambda: is_gone(worker), 10)
        server.process.wait(10)
        assert "Traceback" not in server.log
