"""What one unusual client costs the others, and what refusing it costs the server."""

import argparse
import base64
import contextlib
import io
import json
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx
import PIL.Image
import psutil
from PIL.PngImagePlugin import PngInfo

from benchmarks.comparing import compare
from benchmarks.harness import Body, imported, post, server_process, tiller_with_page
from benchmarks.support.pictures import claiming_size
from benchmarks.workloads import NO_DRAFTS, SMALL, prose

COSTLY_GRAMMAR = 'root ::= x "§"\nx ::= x x | y\ny ::= "(" x ")" | [a-z] | " "'
_ENDLESS = {"prompt": "Once upon a time", "max_tokens": 4000, "ignore_eos": True, "stream": True}
_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"


def huge_card() -> bytes:
    (info := PngInfo()).add_text("chara", base64.b64encode(b'{"name": "Orla"}').decode())
    PIL.Image.new("1", (8000, 8000)).save(file := io.BytesIO(), "PNG", pnginfo=info)
    return file.getvalue()


@contextlib.contextmanager
def _streaming(port: int, body: Body) -> Iterator[list[float]]:
    """When each of its events came. The first has."""
    times, has_begun, is_over = list[float](), threading.Event(), threading.Event()

    def read() -> None:
        with httpx.stream("POST", f"http://127.0.0.1:{port}{_COMPLETIONS}", json=body, timeout=None) as response:
            for _ in response.raise_for_status().iter_raw():
                times.append(time.perf_counter())
                has_begun.set()
                if is_over.is_set():
                    return

    with ThreadPoolExecutor(1) as thread:
        thread.submit(read)
        has_begun.wait()
        try:
            yield times
        finally:
            is_over.set()


def first_token(port: int, rounds: int) -> None:
    def beside(bodies: list[Body]) -> Callable[[int], float]:
        def milliseconds(number: int) -> float:
            with contextlib.ExitStack() as streams:
                for body in bodies:
                    streams.enter_context(_streaming(port, body))
                time.sleep(1)
                started = time.perf_counter()
                post(port, _COMPLETIONS, {"prompt": f"{number} {len(bodies)}: the sea is", "max_tokens": 1})
                return 1000 * (time.perf_counter() - started)

        return milliseconds

    crowd = _ENDLESS | {"prompt": [f"Story {number}:" for number in range(16)], "n": 16}
    sides = {"beside eight streams": beside([_ENDLESS] * 8), "beside 256 long replies": beside([crowd])}
    compare("A short request's first token", sides, rounds, "ms")


def _unusual(port: int) -> dict[str, tuple[str, Body | bytes]]:
    text, short = (prose() * 100)[:15_000_000], {"prompt": "Once", "max_tokens": 4}
    chain: Body = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(1500)} | {
        "d1500": {}
    }
    phrases, many = [f"{n} {text[n:][:1000]}" for n in range(4000)], {"prompt": ["Once"] * 16, "n": 16, "max_tokens": 2}
    question = {"messages": [{"role": "user", "content": "Tell a story."}], "ignore_eos": True}
    image = {
        "type": "image_url",
        "image_url": f"data:image/png;base64,{base64.b64encode(claiming_size(20_000, 20_000)).decode()}",
    }
    book = {"entries": {"0": {"key": ["/(a{1000}){10000}/"], "content": "x"}}}
    imported(port, "notebook", text[:3_000_000])
    return {
        "A chain of 1,500 $refs": (_COMPLETIONS, short | {"json_schema": {"$defs": chain, "$ref": "#/$defs/d0"}}),
        "A costly grammar": (_COMPLETIONS, _ENDLESS | {"stream": False, "grammar_string": COSTLY_GRAMMAR}),
        "4 MB of phrases, 256 choices": (_COMPLETIONS, many | {"banned_strings": phrases}),
        "A prompt of 15 MB": (_COMPLETIONS, short | {"prompt": text}),
        "The same with truncation_length": (_COMPLETIONS, short | {"prompt": text, "truncation_length": 512}),
        "A message of 15 MB": (_CHAT, {"messages": [{"role": "user", "content": text}]}),
        "5 million empty lists": (_COMPLETIONS, short | {"user": [[]] * 5_000_000}),
        "An image of 400 million pixels": (_CHAT, {"messages": [{"role": "user", "content": [image]}]}),
        "168,000 logprobs, whole": (_CHAT, question | {"n": 8, "top_logprobs": 20, "max_tokens": 1000}),
        "A search through 3 MB": ("/ui/notebook/listed", {"words": "statement"}),
        "A lore key that unrolls": ("/ui/lorebook/import_file?name=a", book),
        "A card of 64 million pixels": ("/ui/character/import_file?name=a", huge_card()),
    }


def _cost(server: psutil.Process, send: Callable[[], int]) -> tuple[int, float, float]:
    """The status; then the CPU seconds and the most megabytes that the server and its children spent on it."""
    first: dict[int, tuple[float, int]] = {}
    seconds, peak, began = dict[int, float](), 0, time.time()

    def look() -> int:
        grown = 0
        for process in (server, *server.children()):
            with contextlib.suppress(psutil.Error):
                now = sum(process.cpu_times()[:2]), process.memory_info().rss
                before = first.setdefault(process.pid, (0, 0) if process.create_time() > began else now)
                seconds[process.pid], grown = now[0] - before[0], grown + now[1] - before[1]
        return grown

    look()
    with ThreadPoolExecutor(1) as thread:
        status = thread.submit(send)
        while not status.done():
            time.sleep(0.01)
            peak = max(peak, look())
    return status.result(), sum(seconds.values()), peak / 1e6


def unusual_requests(port: int) -> None:
    server, client = server_process(port), httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None)
    for name, (path, body) in _unusual(port).items():
        content = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()

        def send(path: str = path, content: bytes = content) -> int:
            with client.stream("POST", path, content=content) as response:
                sum(map(len, response.iter_raw()))
                return response.status_code

        with _streaming(port, _ENDLESS) as times:
            time.sleep(1)
            calm, status = len(times), send()
            time.sleep(0.3)
        gaps = [1000 * (later - earlier) for earlier, later in pairwise(times)]
        print(
            f"{name}: {status}; gap {max(gaps[calm - 1 :]):.0f} ms, usually {statistics.median(gaps[:calm]):.0f}",
            end="",
        )
        if status == 400:
            client.post(_COMPLETIONS, json={"prompt": "a", "regex": "a"})  # a sandbox's start is no request's cost
            print("; refused in {1:.2f} CPU s and {2:.0f} MB".format(*_cost(server, send)), end="")
        print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    with tiller_with_page("--model", flags.model, "--parallel", 9, *NO_DRAFTS) as port:  # a place beside the eight
        first_token(port, flags.rounds)
        unusual_requests(port)


if __name__ == "__main__":
    main()
