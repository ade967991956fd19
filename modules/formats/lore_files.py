"""Lorebooks as files: SillyTavern's world info, a V3 lorebook, or the book in a card."""

import copy
import json
from collections.abc import Iterator, Sequence

from modules.errors import StorageError
from modules.formats import files, lore
from modules.formats.card_files import parse_card
from modules.formats.cards import fields_of
from modules.formats.lore import SPELLINGS, BookOptions, Lorebook, Raw, folded, holders, key_for, write_field

_BOOKKEEPING = (
    *("uid", "id", "extensions", "displayIndex", "addMemo", "use_regex", "entries", "name", "spec"),
    *("lorebookVersion", "lastUpdatedAt", "kind"),
)


def parse_book(data: bytes, name: str) -> tuple[Raw, Sequence[str]]:
    """Returns the book, and warnings about its file."""
    if data.startswith((b"\x89PNG", b"PK")):
        content, _, _, warnings = parse_card(data, name)
    else:
        text, warnings = files.decode_text(data, name)
        content = files.parse_data(text, name)
    fields = fields_of(content) if isinstance(content, dict) else {}
    for book in (content, fields, fields.get(key_for("character_book", fields))):
        if isinstance(book, dict) and isinstance(entries := book.get(key_for("entries", book)), dict | list):
            for slot, entry in entries.items() if isinstance(entries, dict) else enumerate(entries):
                if not isinstance(entry, dict):
                    raise StorageError(f"{name} is damaged: its entry {slot} holds no fields.")
            return book, warnings
    raise StorageError(f"{name} is not a lorebook: it has no entries.")


def to_world_info(book: Lorebook) -> str:
    entries = {}
    for number, (slot, raw) in enumerate(book.raw_entries.items()):
        read = book.entries[slot]
        if not book.is_world_info:
            raw = copy.deepcopy(raw)
            known = {folded(each) for spellings in SPELLINGS.values() for each in spellings[:2]}
            for holder in holders(raw):
                for key in [key for key in holder if folded(key) in known]:
                    del holder[key]
            for name, value in read:
                write_field(raw, name, value, is_world_info=True)
            slot, raw["uid"] = str(number), number
        if read.position is None and "position" not in raw:  # SillyTavern has no automatic position.
            late = {"position": lore.AT_DEPTH, "depth": lore.AUTO_DEPTH}
            raw = raw | ({"position": lore.AFTER_CHARACTER} if read.constant else late)
        entries[slot] = raw
    return json.dumps(book.raw | {key_for("entries", book.raw): entries}, ensure_ascii=False, indent=1)


def unused_fields(book: Lorebook) -> Iterator[str]:
    """Yields the fields and decorators in the book that Tiller does not act on."""
    spellings = (each for own in SPELLINGS.values() for each in own)
    known = set(map(folded, (*_BOOKKEEPING, *BookOptions.model_fields, *spellings)))
    for holder in (each for entry in (book.raw, *book.raw_entries.values()) for each in holders(entry)):
        yield from (key for key, value in holder.items() if folded(key) not in known and files.has_content(value))
    for entry in book.entries.values():
        yield from entry.decorated()[1]
        if "lorebookVersion" in book.raw:  # In NovelAI, a key with " & " matches only if both parts are present.
            yield from (f"the & in the key “{key}”" for key in entry.keys if " & " in key)
    yield from book.problems
