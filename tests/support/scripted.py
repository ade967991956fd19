"""A model that does what its prompt says, to force exact tokens and faults.

Prompts are bytes and replies are words, so the trailing words are the reply so far. A prompt with no
script gets a fixed random model of the last two tokens.
"""

import json
import os
import re
import time
import zlib

import numpy as np

from modules.errors import LoadError
from modules.loaders.contract import Loader, ModelInfo
from modules.text.vocabulary import Vocabulary

BOS, END, FIRST_WORD = 256, 257, 258
CHATTER = [" the", " sea", " Sea", " wind", " and", " a", "a", "b", "c", " b", "ab", "\n", ".", "é", "É", "1", "2", '"']
SPOKEN = [
    *["red", " fox", "tea ", "HA", "L", "T", " more", " rose", "flower", "<think>", "</think>", "<tool", "_call>"],
    *["</tool_call>", '{"name": "add", ', '"arguments": {"x": 1}}', "{", "}", ":", ",", "[", "]", " ", " word"],
    *["<img src=x onerror=document.title='run'>", "![](http://127.0.0.1:9/x.png)", "**bold**", "$x^2$", "```\n"],
]
WORDS = [word.encode() for word in CHATTER + SPOKEN] + [
    b"\xf0\x9f",
    b"\x8c",
    b"\xb5\xe5",
    b"\xb1\xb1",
    b"\xc3",
    b"\x89",
]


def word_id(word):
    return FIRST_WORD + WORDS.index(word if isinstance(word, bytes) else word.encode())


def script(*words, rows=(), **options):
    """Text for a prompt. `rows` give probabilities by word; options are `loop`, `delay` and `fault`."""
    steps = [{word_id(word): p for word, p in row.items()} for row in (*({word: 1} for word in words), *rows)]
    return "@" + json.dumps({"steps": steps, **options}, separators=(",", ":")) + "@"


class ByteTokenizer:
    def encode(self, text):
        special = {"<s>": [BOS], "</s>": [END]}
        return [token for part in re.split("(</?s>)", text) for token in special.get(part) or part.encode()]


def vocabulary(sentencepiece=False):
    turns = "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    return Vocabulary(
        token_bytes=[bytes([byte]) for byte in range(256)] + [b"<s>", b"</s>", *WORDS],
        special=frozenset({BOS, END}),
        end_tokens=frozenset({END}),
        tokenizer=ByteTokenizer(),
        opening=(BOS,) if sentencepiece else (),
        pads_first_word=sentencepiece,
        chat_template="{{ bos_token }}" + turns + "{% if add_generation_prompt %}[assistant]{% endif %}",
        bos_text="<s>",
    )


class ScriptedLoader(Loader):
    def __init__(self, context_size=8192, sentencepiece=False, cache_tokens=50_000, can_rollback=True, name="scripted"):
        self.info = ModelInfo(name, "a script", vocabulary(sentencepiece), context_size)
        self.cache_tokens, self.can_rollback = cache_tokens, can_rollback
        self.sequences = {}
        self.fed = 0
        self.widest = 0
        self._scripts = {}
        size = len(self.info.vocabulary)
        self._chatter = np.full((61, size), -12, np.float32)
        self._chatter[:, FIRST_WORD : FIRST_WORD + len(CHATTER)] = np.random.default_rng(0).normal(
            0, 3, (61, len(CHATTER))
        )
        self._chatter[:, END] = -1

    def forward(self, feeds):
        rows, delay = [], 0
        self.widest = max(self.widest, sum(len(feed.tokens) for feed in feeds))
        for feed in feeds:
            tokens = self.sequences.setdefault(feed.sequence, [])
            assert len(tokens) == feed.start and feed.start + len(feed.tokens) <= self.info.context_size
            tokens += feed.tokens
            self.fed += len(feed.tokens)
            if feed.sequence not in self._scripts or any(token == ord("@") for token in feed.tokens):
                found = re.findall(rb"@(\{.*?\})@", bytes(token for token in tokens if token < 256))
                self._scripts[feed.sequence] = json.loads(found[-1]) if found else None
            plan = self._scripts[feed.sequence]
            rows += [self._row(tokens, end, plan) for end in range(len(tokens) - feed.rows + 1, len(tokens) + 1)]
            delay = max(delay, plan.get("delay", 0) if plan else 0)
        if delay:
            time.sleep(delay)
        return np.array(rows, np.float32).reshape(-1, len(self.info.vocabulary))

    def _row(self, tokens, end, plan):
        if plan is None:
            return self._chatter[zlib.crc32(str(tokens[max(end - 2, 0) : end]).encode()) % len(self._chatter)]
        position = next((n for n in range(end) if tokens[end - 1 - n] < FIRST_WORD), end)
        steps, row = plan["steps"], np.full(len(self.info.vocabulary), -np.inf)
        if position >= len(steps) and plan.get("fault"):
            return self._fault(plan["fault"], row)
        step = steps[position % len(steps)] if position < len(steps) or plan.get("loop") else {END: 1}
        row[list(map(int, step))] = np.log(list(step.values()))
        return row

    @staticmethod
    def _fault(kind, row):
        if kind == "exit":
            os._exit(3)
        if kind == "hang":
            time.sleep(600)
        if kind == "memory":
            raise MemoryError
        return row * np.nan

    def truncate(self, sequence, length):
        tokens = self.sequences.setdefault(sequence, [])
        del tokens[length if self.can_rollback or length == len(tokens) else 0 :]
        self._scripts.pop(sequence, None)
        return len(tokens)

    def copy(self, source, target, length):
        self.sequences[target] = list(self.sequences[source])
        return self.truncate(target, length)

    def release(self, sequence):
        self.sequences.pop(sequence, None)
        self._scripts.pop(sequence, None)


def open_scripted(options):
    if options.model == "broken":
        raise LoadError("This model is broken on purpose.")
    return ScriptedLoader(options.ctx_size or 8192, options.model == "sentencepiece", name=options.model or "scripted")
