"""What chats and notebooks share: a list, a title, a revision, and a delete that can be undone."""

import json
import time
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from modules.errors import Stale
from modules.store.database import Database


class Run(BaseModel):
    """How a piece of text was generated, so that it can be inspected and replayed."""

    model: str
    settings: dict[str, Any]  # those that are not at their defaults, with the seed
    tokens: list[tuple[int, str, float]] = []  # id, text, logprob
    lead: str = ""  # in a chat, the text that the reply was made to start with
    forced: int = 0  # in a notebook, how many of the tokens were given instead of drawn


@dataclass(frozen=True)
class Document:
    id: int
    title: str
    revision: int
    details: dict[str, Any]


class Documents:
    kind: str
    _holds_text: str  # SQL that finds ?2 in a document's own rows

    def __init__(self, database: Database) -> None:
        self.database = database

    def search(self, words: str = "", limit: int = 200) -> list[tuple[int, str]]:
        """Ids and titles, newest first."""
        matches = f"?2 = '' OR holds(title, ?2) OR EXISTS ({self._holds_text})"
        statement = f"SELECT id, title FROM documents WHERE kind = ?1 AND NOT deleted AND ({matches})"
        return self.database.rows(
            f"{statement} ORDER BY updated DESC LIMIT ?3", self.kind, words.strip().casefold(), limit
        )

    def create(self, title: str, details: dict[str, Any]) -> int:
        statement = "INSERT INTO documents (kind, title, details, updated) VALUES (?, ?, ?, ?)"
        return self.database.write(statement, self.kind, title, json.dumps(details), time.time())

    def get(self, document: int, revision: int | None = None) -> Document:
        """With `revision`, it refuses a caller that has not seen the latest change."""
        statement = "SELECT title, revision, details FROM documents WHERE id = ? AND kind = ? AND NOT deleted"
        rows = self.database.rows(statement, document, self.kind)
        if not rows:
            raise Stale(f"This {self.kind} has been deleted.")
        if revision not in (None, rows[0][1]):
            raise Stale(f"This {self.kind} was changed in another tab. It is up to date now; try again.")
        return Document(document, rows[0][0], rows[0][1], json.loads(rows[0][2]))

    def touch(self, document: int, **details: Any) -> None:
        with self.database.transaction():
            merged = json.dumps(self.get(document).details | details)
            statement = "UPDATE documents SET revision = revision + 1, updated = ?, details = ? WHERE id = ?"
            self.database.write(statement, time.time(), merged, document)

    def rename(self, document: int, title: str) -> None:
        self.database.write("UPDATE documents SET title = ? WHERE id = ? AND kind = ?", title, document, self.kind)

    def set_deleted(self, document: int, deleted: bool) -> None:
        self.database.write("UPDATE documents SET deleted = ? WHERE id = ? AND kind = ?", deleted, document, self.kind)


def title_from(text: str) -> str:
    words = " ".join(text[:500].split())
    return words if len(words) <= 48 else words[:47].rstrip() + "…"
