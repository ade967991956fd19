"""The memory, summary, author's note and lorebooks that a chat or notebook adds to its prompts."""

from typing import Annotated, Any

from pydantic import BaseModel, Field

from modules.settings import validated
from modules.store.database import Database

_Tokens = Annotated[int, Field(ge=0, le=2**24)]


class Memory(BaseModel):
    memory: str = ""
    summary: str = ""
    note: str = ""
    note_depth: Annotated[int, Field(ge=0, le=1000)] = 3
    memory_budget: _Tokens | None = None  # For each budget, None means a default share of the prompt.
    summary_budget: _Tokens | None = None
    note_budget: _Tokens | None = None
    lore_budget: _Tokens | None = None
    lorebooks: list[int] = []
    summarised: int = 0  # The summary covers this many characters of the story.
    model_lines: list[str] = []  # The model wrote these lines of the summary, so it may condense them.
    # This is the summary and its `summarised` from before the model last changed it.
    earlier_summary: tuple[str, int] | None = None


class Memories:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, document: int) -> Memory:
        rows = self._database.rows("SELECT fields FROM memories WHERE document = ?", document)
        return Memory.model_validate_json(rows[0][0]) if rows else Memory()

    def change(self, document: int, **changes: Any) -> None:
        with self._database.transaction():
            fields = validated(Memory, dict(self.get(document)) | changes).model_dump_json(exclude_defaults=True)
            self._database.write("INSERT OR REPLACE INTO memories VALUES (?, ?)", document, fields)
            self._database.write("UPDATE documents SET is_blank = 0 WHERE id = ?", document)
