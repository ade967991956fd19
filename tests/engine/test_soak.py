"""Many clients at once, in every dialect, while models change and workers die. SOAK_REQUESTS=10000 is the long form."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from benchmarks.support.engines import random_settings
from benchmarks.support.pictures import data_url, plain
from benchmarks.support.scripted import write_folder
from tests.support.servers import MODEL, REAL, Server

pytestmark = pytest.mark.slow

REQUESTS = int(os.environ.get("SOAK_REQUESTS", 640))
CLIENTS = 64
DIALS = [[], [{"toward": "glad", "strength": 1}], [{"toward": "glad", "strength": -0.5}, {"away_from": "terse"}]]


class Lost(Exception):
    """The worker was killed during the reply."""


def in_dialect(dialect, prompt, image):
    """The body, and how to find the text in an event."""
    url, text = image and data_url(image), {"type": "text", "text": prompt}
    if dialect == "completions":
        return {"prompt": prompt}, lambda event: event["choices"][0]["text"]
    if dialect == "chat/completions":
        parts = [{"type": "image_url", "image_url": url}] * bool(image) + [text]
        return {"messages": [{"role": "user", "content": parts}]}, lambda e: e["choices"][0]["delta"]["content"]
    if dialect == "responses":
        parts = [{"type": "input_image", "image_url": url}] * bool(image) + [text]
        return {"input": [{"role": "user", "content": parts}], "store": False}, lambda event: event.get("delta", "")
    parts = [{"type": "image", "source": {"type": "url", "url": url}}] * bool(image) + [text]
    return {"messages": [{"role": "user", "content": parts}]}, lambda event: event.get("delta", {}).get("text", "")


def reply(server, kind, manner="stream", **fields):
    dialect, prompt, image, settings = kind
    (body, text_in), text = in_dialect(dialect, prompt, image), ""
    for event in server.events(f"/v1/{dialect}", **body | settings | fields):
        if error := event.get("error") or event.get("response", {}).get("error"):
            assert "worker stopped" in error["message"], error
            raise Lost
        text += text_in(event)
        if manner == "cancel":
            break
        time.sleep(0.02 * (manner == "slow"))
    return text


def soak(server, kinds, requests, clients, models=("",)):
    """Returns the megabytes in use after each quarter. In the second the worker is killed."""
    alone, lost, memory = [reply(server, kind, speculate="off") for kind in kinds], [], []

    def ask(number):
        rng = random.Random(number)
        index, manner = rng.randrange(len(kinds)), rng.choice(["stream", "stream", "slow", "cancel", "shifted"])
        fields = {"speculate": rng.choice(["auto", "off", "lookup", "gs-jacobi"]), "buffer_tokens": rng.randrange(3)}
        dialect, prompt, image, settings = kind = kinds[index]
        fields["model"] = rng.choice(models) if number % 4 == 0 else ""
        if number == requests // 8 * 4 + 1:
            server.worker.kill()
        try:
            if manner == "shifted":  # it is not exact, and must leave the others so
                reply(server, (dialect, prompt[9:], image, settings), context_shift=True, **fields)
            else:
                text = reply(server, kind, manner, **fields)
                assert alone[index].startswith(text) if manner == "cancel" else text == alone[index]
        except Lost:
            lost.append(number)

    with ThreadPoolExecutor(clients) as threads:
        for quarter in range(4):
            list(threads.map(ask, range(quarter, requests, 4), timeout=1800))
            server.wait_for_model()
            memory.append(
                sum(each.memory_info().rss for each in (psutil.Process(server.process.pid), server.worker)) >> 20
            )
    print(f"{requests} requests, {len(lost)} lost; MB in use after each quarter: {memory}")
    assert {number % 4 for number in lost} <= {1} and len(lost) <= clients
    # Whenever it falls idle, the worker checks its cache and that no block is held. It would have been restarted.
    assert server.log.count("ERROR") == 1 and "Traceback" not in server.log
    return memory


def kinds_of(count, settings):
    rng, images = random.Random(0), [None, None, plain((9, 9, 9)), plain((70, 9, 9))]
    dialects = ["completions", "chat/completions", "responses", "messages"]
    story = " ".join(str(rng.random())[2:5] for _ in range(60))
    return [
        (rng.choice(dialects), story[: rng.randrange(240)] + str(number), rng.choice(images), settings(rng))
        for number in range(count)
    ]


def test_soak(tmp_path):
    for name in ("one", "two"):
        write_folder(tmp_path / "models" / name)
    with Server(tmp_path, "--ctx-size", 512, "--auto-load", "--model", "one") as server:
        memory = soak(server, kinds_of(REQUESTS // 10, random_settings), REQUESTS, CLIENTS, ("one", "two"))
        assert memory[-1] <= 1.05 * memory[2] and server.log.count("Loaded two") >= 1


def test_soak_with_dials_on_a_real_model(tmp_path):
    def settings(rng):
        return {"max_tokens": 8, "seed": rng.randrange(9), "dry_multiplier": 0.8, "dials": rng.choice(DIALS)}

    kinds = [(dialect, prompt, None, own) for dialect, prompt, _, own in kinds_of(10, settings)]
    with Server(
        tmp_path, "--model", MODEL, "--device", "cpu", "--ctx-size", 512, "--cache-size", 0, command=REAL
    ) as server:
        memory = soak(server, kinds, REQUESTS // 10, 12)
        assert memory[-1] <= 1.1 * memory[2]
