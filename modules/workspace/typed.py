"""Text boxes that save themselves. A tab says what it began from, so two tabs' changes are both kept."""

from collections.abc import Callable
from typing import NamedTuple

from modules.errors import BadRequest, Stale
from modules.store.characters import Character, Characters
from modules.store.chats import Chats, Setup
from modules.store.preferences import Preferences
from modules.text.splices import merge
from modules.workspace.events import Events, Json

_SETUP = ("system", "user_name", "persona")


class _Field(NamedTuple):
    text: str
    store: Callable[[str], None]


class TypedFields:
    def __init__(self, chats: Chats, characters: Characters, preferences: Preferences, events: Events) -> None:
        self._chats, self._characters, self._preferences, self._events = chats, characters, preferences, events

    def sync(self, key: str, base: str = "", text: str = "", tab: str = "") -> Json:
        """A key is like `draft/7/message`. With `text` equal to `base` it only reads."""
        kind, number, name = [*key.split("/"), "", ""][:3]
        find = {"draft": self._draft, "setup": self._setup, "character": self._character}.get(kind)
        if find is None or not number.isdecimal():
            raise BadRequest("key", "names no text box")
        with self._chats.database.transaction():
            field = find(int(number), name, text != base)
            if (merged := merge(base, field.text, text)) != field.text:
                field.store(merged)
                self._events.publish("typed", key=key, tab=tab)
        return {"text": merged, "is_merged": text != base and merged != text}

    def _draft(self, chat: int, name: str, is_typed: bool) -> _Field:
        if is_typed:
            self._bring_back(chat)
        drafts, edited = self._chats.drafts(chat), name.removeprefix("edit-")
        if name in ("message", "lead"):
            return _Field(drafts.get(name, ""), lambda text: self._chats.set_draft(chat, name, text or None))
        if not edited.isdecimal():
            raise BadRequest("key", "names no text box")

        def store(text: str) -> None:
            self._chats.set_draft(chat, name, text)
            if name not in drafts:
                self._events.publish("chat", id=chat)

        return _Field(drafts.get(name, self._chats.message(chat, int(edited)).version.text), store)

    def _setup(self, chat: int, name: str, is_typed: bool) -> _Field:
        if name not in _SETUP:
            raise BadRequest("key", "names no text box")
        if is_typed:
            self._bring_back(chat)

        def store(text: str) -> None:
            self._chats.note(chat, **{name: text})
            self._preferences.set("setup", self._preferences.get("setup", {}) | {name: text})  # for new chats
            self._events.publish("chat", id=chat)

        return _Field(getattr(Setup.model_validate(self._chats.get(chat).details), name), store)

    def _bring_back(self, chat: int) -> None:
        """If it was deleted in another tab: typing into it is reason enough."""
        if self._chats.revive(chat):
            self._events.publish("chat", id=chat)

    def _character(self, number: int, name: str, _: bool) -> _Field:
        if (character := self._characters.get(number)) is None:
            raise Stale("This character has been deleted.")
        greetings, place = character.alternate_greetings, name.removeprefix("greeting-")

        def store(**changes: object) -> None:
            if not str(changes.get("name", "given")).strip():
                raise BadRequest("Name", "should not be empty")
            self._characters.edit(number, **changes)
            self._events.publish("character")

        if place.isdecimal() and (index := int(place)) <= len(greetings):
            before, after = greetings[:index], greetings[index + 1 :]
            own = "".join(greetings[index : index + 1])
            return _Field(own, lambda text: store(alternate_greetings=[*before, text, *after]))
        if name not in Character.model_fields or not isinstance(text := getattr(character, name), str):
            raise BadRequest("key", "names no text box")
        return _Field(text, lambda text: store(**{name: text}))
