"""What a chat or a notebook keeps in the model's mind besides its text."""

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
    memory_budget: _Tokens | None = None  # None is a share of the room for the prompt, like the next three
    summary_budget: _Tokens | None = None
    note_budget: _Tokens | None = None
    lore_budget: _Tokens | None = None
    lorebooks: list[int] = []
    summarised: int = 0  # how many of the story's characters the summary covers
    model_lines: list[str] = []  # those of the summary that the model wrote, and so may condense
    earlier_summary: tuple[str, int] | None = None  # with its extent, from before the model last wrote in it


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
