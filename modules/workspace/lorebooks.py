"""What can be done to a lorebook, alone or in a card."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

from modules.context.macros import unknown_macros
from modules.errors import BadRequest, Stale
from modules.store import lore_files
from modules.store.lore import Lorebook, Raw
from modules.store.lorebooks import Lorebooks, Owner
from modules.workspace.events import Events, Json

_MOST_NAMED = 30


def unused_report(name: str, book: Lorebook, fields: Iterable[str] = (), texts: Iterable[str] = ()) -> str | None:
    """For the user, once. `fields` and `texts` are those of the card around the book."""
    macros = (
        macro for text in (*texts, *(each.content for each in book.entries.values())) for macro in unknown_macros(text)
    )
    unused = list(dict.fromkeys([*fields, *lore_files.unused_fields(book), *macros]))
    more = f"; and {len(unused) - _MOST_NAMED} more" if len(unused) > _MOST_NAMED else ""
    return f"{name}: {'; '.join(each[:120] for each in unused[:_MOST_NAMED])}{more}" if unused else None


def _checked(name: str) -> str:
    if not name.strip():
        raise BadRequest("Name", "should not be empty")
    return name.strip()


class LorebookCommands:
    def __init__(self, store: Lorebooks, events: Events) -> None:
        self.store, self._events = store, events

    def listed(self) -> list[tuple[int, str]]:
        return self.store.listed()

    def view(self, owner: Owner, id: int, entry: str | None = None, words: str = "") -> Json:
        """The entries that have those words, and all about one of them."""
        name, book = self.store.get(owner, id)
        found = [
            (slot, each.title, each.enabled)
            for slot, each in book.entries.items()
            if words.strip().casefold() in "\n".join([each.name, *each.keys, each.content]).casefold()
        ]
        entry = entry if entry in book.entries else next((slot for slot, _, _ in found), None)
        fields = book.entries.get(entry or "")
        return {"name": name, "options": book.options, "entries": found, "entry": entry, "fields": fields}

    def create(self, name: str) -> int:
        return self._changed(self.store.add(_checked(name), {"entries": {}}))

    def rename(self, id: int, name: str) -> None:
        self.store.rename(id, _checked(name))
        self._changed(id)

    def delete(self, id: int) -> None:
        self.store.set_deleted(id, True)
        self._changed(id)

    def restore(self, id: int) -> None:
        self.store.set_deleted(id, False)
        self._changed(id)

    def set_options(self, owner: Owner, id: int, fields: Mapping[str, Any]) -> None:
        with self._editing(owner, id) as book:
            book.set_options(dict(fields))

    def edit(self, owner: Owner, id: int, entry: str, fields: Mapping[str, Any]) -> None:
        with self._editing(owner, id, entry) as book:
            book.edit(entry, dict(fields))

    def add(self, owner: Owner, id: int, removed: Raw | None = None) -> str:
        with self._editing(owner, id) as book:
            return book.add(removed)

    def remove(self, owner: Owner, id: int, entry: str) -> Raw:
        """Returns what `add` needs to undo it."""
        with self._editing(owner, id, entry) as book:
            return book.remove(entry)

    def import_file(self, data: bytes, name: str) -> Json:
        raw = lore_files.parse_book(data, name)
        title = raw["name"].strip() if isinstance(raw.get("name"), str) else ""
        number = self._changed(self.store.add_once(title or PurePath(name).stem or name, raw))
        return {"id": number, "unused": unused_report(name, Lorebook(raw))}

    def export(self, owner: Owner, id: int) -> tuple[str, str]:
        """A file's name and its text."""
        name, book = self.store.get(owner, id)
        return f"{name}.json", lore_files.to_world_info(book)

    @contextmanager
    def _editing(self, owner: Owner, number: int, entry: str | None = None) -> Iterator[Lorebook]:
        with self.store.editing(owner, number) as book:
            if entry is not None and entry not in book.entries:
                raise Stale("This entry has been deleted.")
            yield book
        self._changed(number)

    def _changed(self, number: int) -> int:
        self._events.publish("lorebook")
        return number
