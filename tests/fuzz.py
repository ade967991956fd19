"""Fuzzes the parsers written here. Needs atheris: `python -m tests.fuzz TARGET -max_total_time=60`.

Each target may refuse its input with a TillerError, and must not fail in any other way.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["modules.context", "modules.store", "modules.text", "modules.settings"]):
    from modules.context import chat
    from modules.context.macros import Macros
    from modules.context.memory import gather
    from modules.errors import TillerError
    from modules.settings import Settings
    from modules.store import chat_files, lore_files
    from modules.store.card_files import parse_card
    from modules.store.characters import read_character
    from modules.store.chats import Setup, Turn
    from modules.store.lore import Lorebook
    from modules.store.memory import Memory
    from modules.store.presets import parse_preset, preset_text
    from modules.text.ban_lines import BanTable, phrases_of
    from modules.text.ban_scanner import BanScanner, Scan
    from modules.text.decoding import Decoder
    from modules.text.matcher import Matcher
from tests.support.cards import ORLA, SILLYTAVERN_CHAT, json_lines, png_card
from tests.support.scripted import vocabulary

DECODER = Decoder(vocabulary())


def cards(data):
    character = read_character(parse_card(data, "card")[0])
    macros = Macros(0, 0)
    history = [Turn.of(message) for message in chat.greeting(character, macros)]
    material = gather(Memory(), {"card": character.book}, chat.scene(history), macros, len, 1000)
    chat.conversation(Setup(), character, history, material, macros)


def lorebooks(data):
    book = Lorebook(lore_files.parse_book(data, "book"))
    again = Lorebook(json.loads(lore_files.to_world_info(book)))
    assert [each.content for each in again.entries.values()] == [each.content for each in book.entries.values()]
    list(lore_files.unused_fields(book))
    book.remove(book.add())


def presets(data):
    fields = parse_preset(data, "preset", Settings).fields
    try:
        assert parse_preset(preset_text(fields).encode(), "again", Settings).fields == fields
    except TillerError as error:
        raise AssertionError("a saved preset must open") from error


def chats(data):
    chat_files.to_json(chat_files.parse_chat(data, "chat")).encode()


def bans(data):
    with contextlib.suppress(ValueError):
        table = BanTable([phrases_of((text := data.decode(errors="replace")).split("\n"))])
        BanScanner(table, lambda _: 0.5).feed(Scan(), text, 0)


def matcher(data):
    text, *patterns = data.split(b",")
    automaton, found = Matcher(patterns), [text.find(pattern) for pattern in patterns if pattern and pattern in text]
    assert automaton.feed(automaton.start, text)[1] == min(found, default=None)


def decoder(data):
    assert DECODER.decode(data + b".") == (data + b".").decode(errors="replace")


BOOK = {"character_book": {"scan_depth": 2, "entries": [{"keys": ["/st.p/i"], "content": "x", "use_regex": True}]}}
WEBUI = {
    "internal": [["a", "b"]],
    "metadata": {"assistant_0": {"versions": [{"content": "b"}], "current_version_index": 0}},
}
SEEDS = {
    cards: [json.dumps(ORLA["data"] | BOOK).encode(), png_card(ORLA), b"name: Orla\ngreeting: Hi {{user}}"],
    lorebooks: [json.dumps(BOOK).encode(), b'{"entries": {"0": {"key": ["a"], "content": "@@depth 1\\nx"}}}'],
    presets: [
        b'temp: 1\nstop: [a]\nlogit_bias: [{text: "[1]", value: 1}]\nbanned_tokens: "[1]"\njson_schema: \'{"a": 1}\''
    ],
    chats: [
        json_lines(SILLYTAVERN_CHAT).encode(),
        json.dumps(WEBUI).encode(),
        (Path(__file__).parent / "formats/chat-1.json").read_bytes(),
    ],
    bans: [b'ash ~ 0.2\nnot *, (but|yet) shiver*\n"*a*"'],
    matcher: [b"abab,ba,abab"],
    decoder: ["é🌵".encode()],
}

if __name__ == "__main__":
    target = next(target for target in SEEDS if target.__name__ == sys.argv[1])

    def run(data):
        with contextlib.suppress(TillerError):
            target(data)

    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS[target]):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], corpus, f"-artifact_prefix={tempfile.gettempdir()}/", *sys.argv[2:]], run)
        atheris.Fuzz()
