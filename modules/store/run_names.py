"""Renames the model in stored runs. The first release named a model that was loaded through a link by its target."""

import json
from typing import Any

from modules.store.database import Database
from modules.store.preferences import Preferences


def rename_runs_once(database: Database, old: str, new: str) -> None:
    """Renames once only, because later runs with the old name really came from a model loaded under it."""
    preferences, key = Preferences(database), f"renamed_runs/{old}"
    if old == new or preferences.get(key, False):
        return

    def renamed(fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"model": new} if fields.get("model") == old and "settings" in fields else fields

    for table, column in (("messages", "details"), ("nodes", "run")):
        mention = f'"model":{json.dumps(old, ensure_ascii=False)}'
        for (number,) in database.rows(f"SELECT id FROM {table} WHERE instr({column}, ?)", mention):
            with database.transaction():
                for (text,) in database.rows(f"SELECT {column} FROM {table} WHERE id = ?", number):
                    changed = json.dumps(
                        json.loads(text, object_hook=renamed), separators=(",", ":"), ensure_ascii=False
                    )
                    database.write(f"UPDATE {table} SET {column} = ? WHERE id = ?", changed, number)
    preferences.set(key, True)
