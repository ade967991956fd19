"""Many clients at once, with cancels and slow readers. SOAK_REQUESTS=10000 runs the long form."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.engines import random_settings
from tests.support.servers import Server

REQUESTS = int(os.environ.get("SOAK_REQUESTS", 640))
CLIENTS = 64


def test_soak(tmp_path):
    rng = random.Random(0)
    kinds = [{"prompt": "tale " * rng.randint(0, 60) + str(n), **random_settings(rng)} for n in range(REQUESTS // 10)]
    with Server(tmp_path, "--ctx-size", 512) as server:
        alone = [server.text(**kind, speculate="off") for kind in kinds]
        processes = [psutil.Process(server.process.pid), server.worker]

        def ask(number):
            rng = random.Random(number)
            kind, manner = rng.randrange(len(kinds)), rng.choice(["whole", "stream", "stream", "slow", "cancel"])
            body = kinds[kind] | {
                "speculate": rng.choice(["auto", "off", "lookup", "gs-jacobi"]),
                "buffer_tokens": rng.randrange(3),
            }
            if manner == "whole":
                assert server.text(**body) == alone[kind]
                return
            text = ""
            for event in server.events(**body):
                text += event["choices"][0]["text"]
                if manner == "cancel":
                    assert alone[kind].startswith(text)
                    return
                time.sleep(0.02 * (manner == "slow"))
            assert text == alone[kind]

        memory = []
        with ThreadPoolExecutor(CLIENTS) as clients:
            for quarter in range(4):
                list(clients.map(ask, range(quarter, REQUESTS, 4), timeout=900))
                memory.append(sum(process.memory_info().rss for process in processes) >> 20)
        print(f"{REQUESTS} requests; MB in use after each quarter: {memory}")
        assert memory[-1] <= 1.05 * memory[1]
        # The worker checks its cache whenever it falls idle, and would have been restarted.
        assert server.worker == processes[1] and "ERROR" not in server.log and "Traceback" not in server.log
