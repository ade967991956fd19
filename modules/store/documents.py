"""What chats and notebooks share: a list, a title, a revision, and a delete that can be undone."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from modules.errors import Stale
from modules.store.database import NEW_UID, Database


class Task(BaseModel, frozen=True):
    """What a notebook's writer asked for."""

    tool: Literal["continue", "fill", "rewrite", "expand", "shorten", "change"] = "continue"
    instruction: str = ""
    length: Literal["sentence", "paragraph"] | Annotated[int, Field(ge=1, le=100_000)] | None = None  # words

    @property
    def only_continues(self) -> bool:
        return self.tool == "continue" and not self.instruction.strip()


CONTINUE = Task()


class PromptOutline(BaseModel):
    """The pieces of a notebook's prompt. They are stored because the memory and the lore in them may change."""

    pieces: list[str | tuple[int, int]]  # texts, and ranges of the notebook's text
    question: str = ""  # with one the prompt is a chat, in which the pieces begin the answer


class Run(BaseModel):
    """How a piece of text was generated, so that it can be inspected and replayed."""

    model: str
    settings: dict[str, Any]  # those that are not at their defaults, with the seed
    tokens: list[tuple[int, str, float]] = []  # id, text, logprob
    lead: str = ""  # in a chat, the text that the reply was made to start with
    forced: int = 0  # in a notebook, how many of the tokens were given instead of drawn
    is_cut: bool = False  # by the length limit
    taken_back: dict[int, list[int]] = {}  # by index, the tokens that began a banned phrase there
    banned: dict[int, list[str]] = {}  # and the text that each led to
    time: float | None = None  # for macros
    woke_at: dict[str, int] = {}  # for lore that is sticky or cooling down: how many messages there were when it woke
    task: Task = CONTINUE
    recipe: PromptOutline | None = None  # Stored runs have it under this name.


@dataclass(frozen=True)
class Document:
    id: int
    title: str
    revision: int
    details: dict[str, Any]


class Documents(ABC):
    kind: str

    def __init__(self, database: Database) -> None:
        self.database = database

    @abstractmethod
    def searchable_texts(self, document: Document) -> Iterable[str]:
        """With all its versions."""

    def stamps(self) -> dict[int, int]:
        """By id, a number that changes whenever the document does."""
        return dict(self.database.rows("SELECT id, stamp FROM documents WHERE kind = ? AND NOT deleted", self.kind))

    def newest(self, limit: int = -1, deleted: bool = False) -> list[tuple[int, str]]:
        """Ids and titles. Times can be equal, since Windows' clock ticks only 64 times a second."""
        statement = (
            "SELECT id, title FROM documents WHERE kind = ? AND deleted = ? ORDER BY updated DESC, id DESC LIMIT ?"
        )
        return self.database.rows(statement, self.kind, deleted, limit)

    def unused(self) -> set[int]:
        """Blank ones without a draft."""
        statement = "SELECT id FROM documents WHERE kind = ? AND is_blank AND id NOT IN (SELECT chat FROM drafts)"
        return {number for (number,) in self.database.rows(statement, self.kind)}

    def blanks(self) -> list[Document]:
        """Those that were begun in the page, and in which nothing has happened since."""
        statement = "SELECT id FROM documents WHERE kind = ? AND is_blank AND NOT deleted ORDER BY updated DESC"
        return [self.get(number) for (number,) in self.database.rows(statement, self.kind)]

    def mark_blank(self, document: int) -> None:
        self.database.write("UPDATE documents SET is_blank = 1, updated = ? WHERE id = ?", time.time(), document)

    def create(self, title: str, details: dict[str, Any], deleted: int = 0) -> int:
        statement = (
            "INSERT INTO documents (kind, title, details, updated, deleted, stamp, uid)"
            f" VALUES (?, ?, ?, ?, ?, random(), {NEW_UID})"
        )
        return self.database.write(statement, self.kind, title, json.dumps(details), time.time(), deleted)

    def get(self, document: int, revision: int | None = None) -> Document:
        """With `revision`, it refuses a caller that has not seen the latest change."""
        statement = "SELECT title, revision, details FROM documents WHERE id = ? AND kind = ? AND NOT deleted"
        rows = self.database.rows(statement, document, self.kind)
        if not rows:
            raise Stale(f"This {self.kind} has been deleted.")
        if revision not in (None, rows[0][1]):
            raise Stale(f"This {self.kind} was changed in another tab. It is up to date now; try again.")
        return Document(document, rows[0][0], rows[0][1], json.loads(rows[0][2]))

    def note(self, document: int, /, **details: Any) -> None:
        """Changes details, but not the revision."""
        with self.database.transaction():
            merged = json.dumps(self.get(document).details | details)
            self.database.write("UPDATE documents SET details = ? WHERE id = ?", merged, document)

    def touch(self, document: int, **details: Any) -> None:
        with self.database.transaction():
            self.note(document, **details)
            statement = "UPDATE documents SET revision = revision + 1, updated = ?, is_blank = 0 WHERE id = ?"
            self.database.write(statement, time.time(), document)

    def drafts(self, document: int) -> dict[str, str]:
        """What has been typed, attached or proposed, and is not yet part of it."""
        return dict(self.database.rows("SELECT name, text FROM drafts WHERE chat = ?", document))

    def set_draft(self, document: int, name: str, text: str | None) -> None:
        if text is None:
            self.database.write("DELETE FROM drafts WHERE chat = ? AND name = ?", document, name)
        else:
            self.database.write("INSERT OR REPLACE INTO drafts VALUES (?, ?, ?)", document, name, text)

    def rename(self, document: int, title: str) -> None:
        statement = "UPDATE documents SET title = ?, is_blank = 0 WHERE id = ? AND kind = ?"
        self.database.write(statement, title, document, self.kind)

    def revive(self, document: int) -> bool:
        """Whether it was in the bin."""
        statement = "UPDATE documents SET deleted = 0 WHERE id = ? AND kind = ? AND deleted = 1 RETURNING id"
        with self.database.transaction():
            return bool(self.database.rows(statement, document, self.kind))

    def set_deleted(self, document: int, deleted: bool) -> None:
        self.database.write("UPDATE documents SET deleted = ? WHERE id = ? AND kind = ?", deleted, document, self.kind)


def title_from(text: str) -> str:
    words = " ".join(text[:500].split())
    return words if len(words) <= 48 else words[:47].rstrip() + "…"
