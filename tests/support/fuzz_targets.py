"""The parsers written here, with inputs to start from. Each may refuse with a TillerError, and in no other way."""

import contextlib
import io
import json
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import PIL.Image
import tokenizers

from benchmarks.support.cards import ORLA, SILLYTAVERN_CHAT, json_lines, png_card
from benchmarks.support.models import write_raw_gguf
from benchmarks.support.pictures import saved
from benchmarks.support.scripted import vocabulary
from modules.chat.chat import Chat
from modules.chat.events import Content, Thinking, ToolCall
from modules.chat.format import ChatFormat
from modules.chat.image_files import BadImage, pixels, read_image
from modules.chat.reader import ReplyReader
from modules.errors import TillerError
from modules.formats import lore_files
from modules.formats.card_files import parse_card, to_charx, to_png
from modules.formats.cards import read_character
from modules.formats.lore import Lorebook, join_book, split_book
from modules.loaders.options import LoadOptions
from modules.loaders.planning.estimate import memory_estimate
from modules.models.gguf.description import describe_gguf
from modules.models.gguf.header import Unsupported
from modules.settings import Settings
from modules.store import chat_files
from modules.store.chats import Setup, Turn
from modules.store.presets import parse_preset, preset_text
from modules.store.story_memory import Memory
from modules.story import chat
from modules.story.macros import Macros
from modules.story.prompt_parts import gather
from modules.text.ban_lines import BanTable, phrases_of
from modules.text.ban_scanner import BanScanner, Scan
from modules.text.decoding import Decoder
from modules.text.matcher import Matcher

TESTS = Path(__file__).parents[1]
DECODER = Decoder(vocabulary())


def cards(data):
    character = read_character(parse_card(data, "card")[0])
    macros = Macros(0, 0)
    history = [Turn.of(message) for message in chat.greeting(character, macros)]
    material = gather(Memory(), {"card": Lorebook(character.character_book)}, chat.scene(history), macros, len, 1000)
    chat.conversation(Setup(), character, history, material, macros)


def lorebooks(data):
    book = Lorebook(lore_files.parse_book(data, "book")[0])
    again = Lorebook(json.loads(lore_files.to_world_info(book)))
    assert [each.content for each in again.entries.values()] == [each.content for each in book.entries.values()]
    list(lore_files.unused_fields(book))
    rest, entries, _ = split_book(book.raw)
    assert join_book(rest, entries) == book.raw


def presets(data):
    fields = parse_preset(data, "preset", Settings).fields
    try:
        assert parse_preset(preset_text(fields).encode(), "again", Settings).fields == fields
    except TillerError as error:
        raise AssertionError("a saved preset must open") from error


def chats(data):
    chat_files.to_json(chat_files.parse_chat(data, "chat"))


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


def charx(data):
    """The bytes of an archive are mostly guarded by checksums, so its card is changed too."""
    for archive in (data, zipped(data)):
        with contextlib.suppress(TillerError):
            file = parse_card(archive, "card")
            parse_card(
                to_charx(file.card, file.archive, file.picture) if file.archive else to_png(file.card, file.picture),
                "again",
            )


def zipped(card):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("card.json"), card, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def images(data):
    with contextlib.suppress(BadImage):
        assert pixels(image := read_image(data)).size == image.size


def gguf_files(data):
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(Unsupported):
        (path := Path(folder, "a.gguf")).write_bytes(data + bytes(GGUF_WEIGHTS))
        memory_estimate(LoadOptions(model=str(path), device="cpu"))
        describe_gguf(path)[2].encode_prompt("ab é")


def gguf_header():
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())[:31], "!#"]
    sizes = {"block_count": 1, "context_length": 64, "embedding_length": 64, "feed_forward_length": 64}
    heads = {"attention.head_count": 1, "attention.head_count_kv": 1, "attention.layer_norm_rms_epsilon": 1e-5}
    metadata = {f"llama.{key}": value for key, value in (sizes | heads | {"rope.freq_base": 1e4}).items()}
    own = {"model": "gpt2", "pre": "smollm", "tokens": pieces, "token_type": [1] * 32, "merges": ["! #"]}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in (own | {"eos_token_id": 2}).items()}
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {"token_embd": (32, 64), "output_norm": 64, "blk.0.attn_norm": 64, "blk.0.ffn_norm": 64}
    shapes |= {f"blk.0.{name}": (64, 64) for name in matrices}
    tensors = [(f"{name}.weight", np.zeros(shape, "f")) for name, shape in shapes.items()]
    with tempfile.TemporaryDirectory() as folder:
        return write_raw_gguf(Path(folder, "a"), "llama", metadata, tensors, "Q8_0").read_bytes().rstrip(b"\0")


def chat_formats(data):
    """A template, and after a zero a reply, which must read the same however it is cut."""
    source, _, reply = data.decode(errors="replace").partition("\0")
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
    chat_ = Chat([{"role": "user", "content": "x"}], tools=tools)
    reply_format = ChatFormat(vocabulary(), source).render(chat_).reply
    whole, piecewise = ReplyReader(reply_format), ReplyReader(reply_format)
    events = [event for letter in reply for event in piecewise.feed(letter)] + piecewise.finish("", False)
    assert _meaning(events) == _meaning(whole.finish(reply, False))


def _meaning(events):
    texts = ["".join(each.text for each in events if isinstance(each, kind)) for kind in (Thinking, Content)]
    return texts, [each for each in events if isinstance(each, ToolCall)]


GGUF_WEIGHTS = 40_000  # bytes, all zero
REPLY = b'\0<think>a</think>b<tool_call>{"name": "add", "arguments": {"x": [1]}}</tool_call>'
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
        (TESTS / "formats/chat-1.json").read_bytes(),
    ],
    charx: [zipped(json.dumps(ORLA)), json.dumps(ORLA).encode(), png_card(ORLA)],
    images: [saved(PIL.Image.new("RGB", (9, 7), "red"), kind) for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP")],
    gguf_files: [gguf_header()],
    chat_formats: [path.read_bytes() + REPLY for path in sorted(TESTS.glob("templates/*.jinja"))],
    bans: [b'ash ~ 0.2\nnot *, (but|yet) shiver*\n"*a*"'],
    matcher: [b"abab,ba,abab"],
    decoder: ["é🌵".encode()],
}
