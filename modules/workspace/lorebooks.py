"""The page's commands for lorebooks, whether they stand alone or are part of a character card."""

from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

from modules.errors import BadRequest
from modules.formats import lore_files
from modules.formats.lore import Lorebook
from modules.store.lore_entries import Owner
from modules.store.lorebooks import Lorebooks
from modules.story.macros import unknown_macros
from modules.workspace.events import Events, Json

_MOST_NAMED = 30


def unused_report(name: str, book: Lorebook, fields: Iterable[str] = (), texts: Iterable[str] = ()) -> list[str]:
    """Warns of imported fields and macros that Tiller does not use. `fields` and `texts` come from the book's card."""
    macros = (
        macro for text in (*texts, *(each.content for each in book.entries.values())) for macro in unknown_macros(text)
    )
    unused = list(dict.fromkeys([*fields, *lore_files.unused_fields(book), *macros]))
    more = f"; and {len(unused) - _MOST_NAMED} more" if len(unused) > _MOST_NAMED else ""
    named = "; ".join(each[:120] for each in unused[:_MOST_NAMED])
    return [f"Kept and exported again, but not used, in {name}: {named}{more}."] if unused else []


def _checked(name: str) -> str:
    if not name.strip():
        raise BadRequest("Name", "should not be empty")
    return name.strip()


class LorebookCommands:
    def __init__(self, store: Lorebooks, events: Events) -> None:
        self.store, self._events = store, events

    def listed(self) -> list[tuple[int, str]]:
        return self.store.listed()

    def view(self, owner: Owner, id: int, entry: str | None = None, words: str = "", shown: int = 200) -> Json:
        """Returns the first entries that contain `words`, and all the fields of the selected entry."""
        book, words = self.store.get(owner, id), words.strip().casefold()
        found = [
            (slot, each.title, each.enabled)
            for slot, each in book.entries.items()
            if not words or words in "\n".join([each.name, *each.keys, each.content]).casefold()
        ]
        entry = entry if entry in book.entries else next((slot for slot, _, _ in found), None)
        fields = book.entries.get(entry or "")
        return {
            "name": self.store.name(owner, id),
            "options": book.options,
            "entries": found[:shown] + [each for each in found[shown:] if each[0] == entry],
            "has_more": len(found) > shown,
            "entry": entry,
            "fields": fields,
        }

    def create(self, name: str) -> int:
        return self._changed(self.store.add(_checked(name), {"entries": {}}))

    def rename(self, id: int, name: str) -> None:
        self.store.rename(id, _checked(name))
        self._changed(id)

    def delete(self, id: int) -> None:
        self.store.set_deleted(id, True)
        self._changed(id)

    def set_options(self, owner: Owner, id: int, fields: Mapping[str, Any]) -> None:
        self.store.set_options(owner, id, dict(fields))
        self._changed(id)

    def edit(self, owner: Owner, id: int, entry: str, fields: Mapping[str, Any]) -> None:
        self.store.entries(owner, id).edit(entry, dict(fields))
        self._changed(id)

    def add(self, owner: Owner, id: int) -> str:
        slot = self.store.entries(owner, id).add()
        self._changed(id)
        return slot

    def remove(self, owner: Owner, id: int, entry: str) -> int:
        """Moves an entry to the Bin, and returns its id there."""
        removed = self.store.entries(owner, id).remove(entry)
        self._changed(id)
        return removed

    def import_file(self, data: bytes, name: str) -> Json:
        raw, warnings = lore_files.parse_book(data, name)
        title = raw["name"].strip() if isinstance(raw.get("name"), str) else ""
        number = self._changed(self.store.add_once(title or PurePath(name).stem or name, raw))
        return {"id": number, "warnings": [*warnings, *unused_report(name, Lorebook(raw))]}

    def export(self, owner: Owner, id: int) -> tuple[str, str]:
        """Returns the lorebook's file name and its text."""
        return f"{self.store.name(owner, id)}.json", lore_files.to_world_info(Lorebook(self.store.raw(owner, id)))

    def _changed(self, number: int) -> int:
        self._events.publish("lorebook")
        return number
