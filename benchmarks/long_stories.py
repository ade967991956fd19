"""What a full context costs: tokens read again, a shift's error, the wait in the page, and the building of a prompt."""

import argparse
import itertools
import json
import random
import statistics
import sys
import textwrap
import time
from collections.abc import Callable
from functools import partial

import httpx
import psutil
import torch
from playwright.sync_api import Browser

from benchmarks.browsing import find_chromium, open_browser, open_page, wait_for
from benchmarks.comparing import compare
from benchmarks.harness import Body, imported, post, tiller, tiller_with_page
from benchmarks.support.engines import Feeder
from benchmarks.workloads import MEDIUM, NO_DRAFTS, STORIES, prose
from modules.loaders.opening import open_model
from modules.loaders.options import LoadOptions

LENGTH, TURNS = 4096, 10
_SYSTEM = "You are Orla, who keeps a lighthouse and teaches Python to whoever comes by. You answer briefly and kindly."


def _passages(characters: int) -> list[str]:
    return textwrap.wrap(prose(), characters)


def read_again(port: int, title: str, first: int, client_cuts: bool = False, **fields: object) -> None:
    """Of a chat that is full from the start. The model writes the last replies itself."""
    passages = iter(_passages(450)[first:])
    messages = [{"role": "system", "content": _SYSTEM}]
    messages += [{"role": role, "content": next(passages)} for role in ("user", "assistant") * 25]
    read = whole = cuts = 0
    for turn in range(TURNS + 1):
        messages.append({"role": "user", "content": next(passages)})
        body = {"messages": messages, "max_tokens": 100, "min_tokens": 100, "seed": turn, "min_p": 0.05} | fields
        while client_cuts:
            text = post(port, "/v1/internal/chat-prompt", body)["prompt"]
            if post(port, "/v1/internal/token-count", {"text": text})["length"] <= LENGTH - 100:
                break
            del messages[1:3]
        reply = post(port, "/v1/chat/completions", body)
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        tokens, cached = reply["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        if turn:
            read, whole, cuts = read + tokens - cached, whole + tokens, cuts + (cached < tokens / 2)
    print(f"{title}: {read / whole:.1%} read again; most of the prompt on {cuts} of {TURNS} turns", flush=True)


def shift_error(model: str) -> None:
    """Each turn drops as many tokens after the system prompt as it adds, so the error can build up."""
    loader, step = open_model(LoadOptions(model=model, device="cpu", ctx_size=LENGTH)), 200
    system, text = (loader.info.vocabulary.encode_prompt(each) for each in (_SYSTEM, prose()))
    feeder, figures = Feeder(loader), []

    def logprobs(tokens: list[int], may_shift: bool) -> torch.Tensor:
        """For the turn's new tokens."""
        sequence = feeder.start(tokens, reusable=(old := len(tokens) - step), may_shift=may_shift)
        while sequence.num_computed < old:
            feeder.cache.reserve(sequence, len(tokens))
            feeder.cache.shift(sequence)
            if (end := feeder.cache.chunk_end(sequence, min(old, sequence.num_computed + 256))) > sequence.num_computed:
                feeder.feed((sequence, end, 0))
        logits = feeder.feed((sequence, len(tokens), step))
        feeder.cache.detach(sequence, keep=may_shift)
        return torch.tensor(logits).log_softmax(1)

    for turn in range(TURNS + 1):
        *tokens, last = [*system, *text[turn * step :]][:LENGTH]
        rough = logprobs(tokens, may_shift=True)
        if turn:
            exact, following = logprobs(tokens, may_shift=False), [*tokens, last][-step:]
            losses = (torch.nn.functional.nll_loss(each, torch.tensor(following)) for each in (exact, rough))
            same = (exact.argmax(1) == rough.argmax(1)).float().mean()
            figures.append([(exact.exp() * (exact - rough)).sum(1).mean(), same, *losses])
    table = torch.tensor(figures)
    divergence, same, exact, rough = table.mean(0)
    print(f"KL of a shift {divergence:.4f} (first turn {table[0, 0]:.4f}, last {table[-1, 0]:.4f});", end=" ")
    print(f"same top token {same:.1%}; perplexity {(rough - exact).exp() - 1:+.1%}", flush=True)


def _chat_of(port: int, tokens: int) -> str:
    """A file of a chat whose prompt has nearly so many tokens."""
    passages = _passages(450)
    turns: list[list[str]] = []
    used = 0
    while used < tokens - 4:
        if not turns or len(turns[-1][1]) > 450:
            turns.append(["And then?", ""])
        words = passages[len(turns)].split()
        turns[-1][1] += " " + " ".join(words if used < tokens - 200 else words[: (tokens - used) // 3])
        view = post(port, "/ui/context/view", {"id": imported(port, "chat", json.dumps({"internal": turns}))})
        used = view["used"]
    return json.dumps({"internal": turns})


def first_token(browser: Browser, port: int, rounds: int) -> None:
    """The context has room for 200 tokens more than `LENGTH`."""
    post(port, "/ui/context/set_reads_ahead", {"is_on": False})
    post(port, "/ui/settings/change", {"id": 0, "name": "max_tokens", "value": 56})
    long, full = _chat_of(port, LENGTH), _chat_of(port, LENGTH + 190)
    post(port, "/ui/context/set_reads_ahead", {"is_on": True})

    def wait(chat: str | None, cuts: bool, number: int) -> float:
        document = imported(port, "chat", chat) if chat else post(port, "/ui/chat/begin", {})
        with open_page(browser, port, chat=document) as page:
            page.get_by_label("Message", exact=True).fill(f"{number}. {STORIES[number % len(STORIES)]}")
            time.sleep(2)
            while psutil.cpu_percent(1) > 25:
                pass
            started = time.perf_counter()
            page.keyboard.press("Enter")
            wait_for(page, ".message.writing .tail > *")
            waited = time.perf_counter() - started
            post(port, "/ui/chat/stop", {"id": document})
            assert not cuts or post(port, "/ui/context/view", {"id": document})["context_start"]
        return 1000 * waited

    sides = {
        "an empty chat": partial(wait, None, False),
        f"{LENGTH} tokens": partial(wait, long, False),
        "a turn that cuts": partial(wait, full, True),
    }
    compare("From Enter to the first token in the page", sides, rounds, "ms")


def manuscript(words: int, entries: int, patterns: int) -> tuple[list[str], Body]:
    """Paragraphs that each name two people, and a world-info file in which each person's entry names another."""
    rng, syllables = random.Random(0), ["ka", "mi", "ro", "sel", "tan", "vor", "wen", "yu"]
    names = rng.sample(["".join(parts).title() for parts in itertools.product(syllables, repeat=3)], entries)
    sentences, paragraphs = prose().replace("\n\n", " ").split(". "), []
    while words > 0:
        paragraphs.append("{} wrote to {}. ".format(*rng.sample(names, 2)) + ". ".join(rng.sample(sentences, 4)) + ".")
        words -= len(paragraphs[-1].split())
    book = {
        str(n): {
            "key": [name, f"/house of {name}/i" if n < patterns else f"house of {name}"],
            "content": f"{name} knows {rng.choice(names)}. {sentences[n]}.",
        }
        for n, name in enumerate(names)
    }
    return paragraphs, {"entries": book}


def building(port: int, patterns: int) -> None:
    """All of the page's request for the context, each time after another paragraph or message has been typed."""
    paragraphs, book = manuscript(100_000, 500, patterns)
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}/ui", trust_env=False, timeout=None)
    post(port, "/ui/context/set_reads_ahead", {"is_on": False})
    lorebook = imported(port, "lorebook", json.dumps(book))
    notebook = imported(port, "notebook", "\n\n".join(paragraphs))
    chat = imported(port, "chat", json.dumps({"internal": list(zip(paragraphs[::2], paragraphs[1::2], strict=False))}))

    def in_notebook(text: str) -> Body:
        state = post(port, "/ui/notebook/sync", {"id": notebook})
        edit = {"id": text, "start": state["length"], "removed": 0, "text": f"\n\n{text}"}
        state = post(port, "/ui/notebook/sync", {"id": notebook, "version": state["version"], "edits": [edit]})
        return {"id": notebook, "cursor": [state["version"], state["length"]]}

    def in_chat(text: str) -> Body:
        key = f"draft/{chat}/message"
        post(
            port,
            "/ui/typed/sync",
            {"key": key, "base": post(port, "/ui/typed/sync", {"key": key})["text"], "text": text},
        )
        return {"id": chat}

    typists: dict[int, Callable[[str], Body]] = {notebook: in_notebook, chat: in_chat}
    for (document, typed), title in zip(typists.items(), ("A notebook", "A chat"), strict=True):
        post(port, "/ui/memory/use_lorebook", {"id": document, "book": lorebook, "is_used": True})
        times = []
        for paragraph in paragraphs[:21]:
            place, started = typed(f"Later: {paragraph}"), time.perf_counter()
            view = client.post("/context/view", json=place).raise_for_status().json()
            times.append(1000 * (time.perf_counter() - started))
        first, *later = times
        print(f"{title}, {patterns} patterns: {statistics.median(later):.0f} ms, at most {max(later):.0f},", end=" ")
        print(f"at first {first:.0f}; {view['used']} tokens, {len(view['lore'])} entries woke", flush=True)


def main() -> None:
    parts = ("reading", "shift", "page", "building")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MEDIUM)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    flags = parser.parse_args()
    server = ("--model", flags.model, *NO_DRAFTS, "--ctx-size", LENGTH + 256)
    if "reading" in flags.parts:
        with tiller(*server) as port:
            read_again(port, "truncation_length alone", 0, truncation_length=LENGTH)
            read_again(port, "truncation_step 0.4", 70, truncation_length=LENGTH, truncation_step=0.4)
            read_again(port, "The client cuts, context_shift", 140, client_cuts=True, context_shift=True)
    if "shift" in flags.parts:
        shift_error(flags.model)
    if "page" in flags.parts:
        chromium = find_chromium() or sys.exit("Chromium must be on PATH")
        with tiller_with_page(*server) as port, open_browser(chromium) as browser:
            first_token(browser, port, flags.rounds)
    if "building" in flags.parts:
        with tiller_with_page(*server) as port:
            building(port, patterns=50)
            building(port, patterns=500)


if __name__ == "__main__":
    main()
