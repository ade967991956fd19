"""Chats: a list of messages, each with its versions."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field, model_validator

from modules.chat.folding import unfolded
from modules.chat.images import mark_of
from modules.errors import Stale
from modules.store.database import Database
from modules.store.documents import Document, Documents, Run
from modules.store.images import Images


def is_true(flag: object) -> bool:
    """Of another app's field."""
    return str(flag).lower() in ("true", "1")


class Attachment(BaseModel):
    name: str
    text: str
    image: str = Field(default="", pattern="^([0-9a-f]{32})?$")  # a digest; then there is no text

    @property
    def in_prompt(self) -> str:
        return mark_of(self.image) if self.image else f"Attached file {self.name}:\n{self.text}\n\n"


class Version(BaseModel):
    text: str
    run: Run | None = None


class Message(BaseModel):
    id: int = Field(default=0, exclude=True)
    role: Literal["user", "assistant", "system"]
    versions: list[Version] = Field(min_length=1)
    current: int = 0
    attachments: list[Attachment] = []
    imported: dict[str, Any] = {}  # another app's fields, kept as they came

    @model_validator(mode="after")
    def _shows_a_version(self) -> "Message":
        self.current = min(max(self.current, 0), len(self.versions) - 1)
        return self

    @property
    def version(self) -> Version:
        return self.versions[self.current]

    @property
    def is_hidden(self) -> bool:
        """From the model. This is how SillyTavern marks it."""
        return self.role == "system" or is_true(self.imported.get("is_system"))


class Turn(NamedTuple):
    """What a prompt needs of a message."""

    id: int
    role: str
    text: str
    woke_at: dict[str, int] | None = None  # if the model wrote it
    images: tuple[str, ...] = ()

    @classmethod
    def of(cls, message: Message) -> "Turn | None":
        """None if it is hidden."""
        files = "".join(each.in_prompt for each in message.attachments)
        text = unfolded(message.version.text)[1] if message.role == "assistant" else files + message.version.text
        run = next((each.run for each in (message.version, *reversed(message.versions)) if each.run), None)
        images = tuple(each.image for each in message.attachments if each.image)
        return None if message.is_hidden else cls(message.id, message.role, text, run.woke_at if run else None, images)


class Setup(BaseModel):
    system: str = ""
    user_name: str = ""
    persona: str = ""
    character: int | None = None


class Chats(Documents):
    kind = "chat"

    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self.images = Images(database)
        self._turn = lru_cache(1 << 14)(lambda number, details: Turn.of(_message(number, details)))

    def searchable_text(self, document: Document) -> str:
        messages = self.messages(document.id)
        attached = [f"{each.name} {each.text}" for message in messages for each in message.attachments]
        return " · ".join([version.text for message in messages for version in message.versions] + attached)

    def create_with(self, title: str, details: dict[str, Any], messages: Iterable[Message]) -> int:
        with self.database.transaction():
            chat = self.create(title, details)
            for message in messages:
                self.add(chat, message)
        return chat

    def messages(self, chat: int, last: int = -1) -> list[Message]:
        rows = self.database.rows(
            "SELECT id, details FROM messages WHERE chat = ? AND NOT deleted ORDER BY id DESC LIMIT ?", chat, last
        )
        return [_message(*row) for row in reversed(rows)]

    def turns(self, chat: int, before: int | None = None) -> list[Turn]:
        """They are read for each few keystrokes, so only new ones are parsed."""
        statement = "SELECT id, details FROM messages WHERE chat = ? AND NOT deleted AND id < coalesce(?, id + 1)"
        return [
            turn for row in self.database.rows(f"{statement} ORDER BY id", chat, before) if (turn := self._turn(*row))
        ]

    def message(self, chat: int, message: int) -> Message:
        rows = self.database.rows(
            "SELECT id, details FROM messages WHERE chat = ? AND id = ? AND NOT deleted", chat, message
        )
        if not rows:
            raise Stale("That message has been deleted.")
        return _message(*rows[0])

    def add(self, chat: int, message: Message) -> None:
        statement = "INSERT INTO messages (chat, role, text, details) VALUES (?, ?, ?, ?)"
        message.id = self.database.write(statement, chat, message.role, message.version.text, message.model_dump_json())

    def save(self, message: Message) -> None:
        statement = "UPDATE messages SET text = ?, details = ? WHERE id = ?"
        self.database.write(statement, message.version.text, message.model_dump_json(), message.id)

    def save_version(self, number: int, index: int, version: Version, keeps_empty: bool) -> None:
        """Versions that were added to the message meanwhile stay."""
        with self.database.transaction():
            for row in self.database.rows("SELECT id, details FROM messages WHERE id = ?", number):
                message = _message(*row)
                message.versions[index : index + 1] = [version]
                if not (version.text or keeps_empty) and len(message.versions) > 1:
                    del message.versions[index]
                    message.current = max(message.current - (message.current >= index), 0)
                self.save(message)

    def set_message_deleted(self, chat: int, message: int, deleted: bool) -> None:
        self.database.write("UPDATE messages SET deleted = ? WHERE chat = ? AND id = ?", deleted, chat, message)

    def all_texts(self) -> list[str]:
        statement = "SELECT text FROM messages JOIN documents ON documents.id = chat"
        return [
            text for (text,) in self.database.rows(f"{statement} WHERE NOT (documents.deleted OR messages.deleted)")
        ]


def _message(number: int, details: str) -> Message:
    message = Message.model_validate_json(details)
    message.id = number
    return message
