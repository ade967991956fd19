"""What dials do to a text's mood and likelihood, and what they and long lists of bans cost."""

import argparse
import statistics
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import transformers

from benchmarks.comparing import compare
from benchmarks.harness import Body, post, tiller, tokens_a_second
from benchmarks.workloads import MEDIUM, NO_DRAFTS, OPENINGS, SAMPLERS, completions, prose

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MOODS = (("cheerful", "gloomy"), ("hopeful", "despairing"), ("kind", "cruel"))
OTHERS = (("terse", "wordy"), ("plain", "flowery"))


def _dial(pair: tuple[str, str], strength: float) -> Body:
    return {"toward": pair[0], "away_from": pair[1], "strength": strength}


def _continuations(port: int, dials: list[Body], each: int) -> tuple[list[str], float]:
    """Also their log-likelihood a token without the dials."""
    fixed = {"max_tokens": 40, "min_tokens": 40, "n": each, "seed": 1, "temperature": 0.8, "min_p": 0.05}
    choices = post(port, "/v1/completions", {"prompt": OPENINGS, "dials": dials, **fixed})["choices"]
    texts = [choice["text"] for choice in choices]

    def logprobs(number: int) -> list[float]:
        opening = OPENINGS[number // each]
        body = {"prompt": opening + texts[number], "echo": True, "logprobs": 0, "max_tokens": 0}
        scored = post(port, "/v1/completions", body)["choices"][0]["logprobs"]
        pairs = zip(scored["text_offset"], scored["token_logprobs"], strict=True)
        return [logprob for offset, logprob in pairs if offset >= len(opening)]

    with ThreadPoolExecutor(4) as threads:
        return texts, statistics.mean(each for own in threads.map(logprobs, range(len(texts))) for each in own)


def effects(port: int, each: int, shows: bool) -> None:
    classify: Any = transformers.pipeline("text-classification", CLASSIFIER, device="cpu")

    def measure(dials: list[Body]) -> tuple[float, float]:
        texts, likelihood = _continuations(port, dials, each)
        print(*(f"    {text!r}\n" for text in texts[:: 4 * each] if shows), sep="", end="")
        return 100 * statistics.mean(result["label"] == "POSITIVE" for result in classify(texts)), likelihood

    positive, plain = measure([])
    print(f"Plain: {positive:.0f}% of {each * len(OPENINGS)} positive, log-likelihood {plain:.2f} a token", flush=True)
    for pair in (*MOODS, *OTHERS):
        (up, above), (down, below) = (measure([_dial(pair, strength)]) for strength in (1, -1))
        print(f"{' / '.join(pair)}: {up:.0f}% and {down:.0f}% positive, {up - down:.0f} points apart;", end=" ")
        print(f"log-likelihood {above - plain:+.2f} and {below - plain:+.2f}", flush=True)


def making(port: int, rounds: int) -> None:
    tokens = post(port, "/v1/internal/encode", {"text": prose()})["tokens"]

    def milliseconds(body: Body) -> float:
        started = time.perf_counter()
        post(port, "/v1/completions", body | {"max_tokens": 1})
        return 1000 * (time.perf_counter() - started)

    def make(number: int) -> float:
        toward, away = (*MOODS, *OTHERS)[number % 5]
        dials = [_dial((f"{toward} ({uuid.uuid4().int % 1000})", away), 1)]  # so that it is not on the disk
        return milliseconds({"prompt": "A", "dials": dials})

    sides = {
        "reading 1,000 tokens": lambda n: milliseconds({"prompt": tokens[1000 * n :][:1000]}),
        "making a dial": make,
    }
    compare("Time", sides, rounds, "ms")


def rates(port: int, rounds: int) -> None:
    words = sorted({word for word in prose().lower().split() if word.isalpha()})
    phrases = [f"{words[n % len(words)]} {words[n // 7 % len(words)]} qzx{n}" for n in range(100_000)]
    settings: dict[str, Body] = {
        "plain": {},
        "three dials": {"dials": [_dial(pair, 0.5) for pair in (MOODS[0], *OTHERS)]},
        "100,000 banned_strings": {"banned_strings": phrases},
        "100,000 bans": {"bans": phrases},
    }
    for own in settings.values():
        tokens_a_second(port, completions(1, 1, 0, own))

    def side(own: Body) -> Any:
        return lambda number: tokens_a_second(port, completions(1, 200, number, SAMPLERS | own))

    compare("One stream of 200 tokens", {name: side(own) for name, own in settings.items()}, rounds)


def main() -> None:
    parts = ("effects", "making", "rates")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MEDIUM)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--each", type=int, default=3, help="continuations of each opening")
    parser.add_argument("--show", action="store_true", help="print some of them")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    flags = parser.parse_args()
    with tiller("--model", flags.model, *NO_DRAFTS) as port:
        if "effects" in flags.parts:
            effects(port, flags.each, flags.show)
        if "making" in flags.parts:
            making(port, flags.rounds)
        if "rates" in flags.parts:
            rates(port, flags.rounds)


if __name__ == "__main__":
    main()
