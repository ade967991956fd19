"""Small things that the page remembers: the last model, each model's options, scores."""

import json
from typing import Any

from modules.store.database import Database


class Preferences:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, key: str, default: Any) -> Any:
        rows = self._database.rows("SELECT value FROM preferences WHERE key = ?", key)
        return json.loads(rows[0][0]) if rows else default

    def set(self, key: str, value: Any) -> None:
        self._database.write("INSERT OR REPLACE INTO preferences VALUES (?, ?)", key, json.dumps(value))
