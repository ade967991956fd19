"""Writes docs/samplers.md's tables from the settings model: `python -m modules.settings_reference`."""

import json
from pathlib import Path

from pydantic.fields import FieldInfo

from modules.settings import Settings, listing

PAGE = Path(__file__).parents[1] / "docs" / "samplers.md"
_MARK = "<!-- The rest is written by `python -m modules.settings_reference`. -->"


def _row(name: str, field: FieldInfo) -> str:
    bounds = {key: getattr(item, key) for item in field.metadata for key in ("ge", "gt", "le") if hasattr(item, key)}
    low, high = bounds.get("ge", bounds.get("gt", 0)), bounds.get("le", 0)
    allowed = "" if not bounds or name == "seed" else f"{low:g} to {high:g}" if high < 1e6 else f"from {low:g}"
    names = ", ".join([f"**`{name}`**", *(f"`{alias}`" for alias in listing(field).aliases)])
    default = "unset" if field.default is None else f"`{json.dumps(field.default)}`"
    return f"| {names} | {default} | {allowed} | {field.description} |"


def updated_page() -> str:
    groups: dict[str, list[str]] = {}
    for name, field in Settings.model_fields.items():
        groups.setdefault(listing(field).group, []).append(_row(name, field))
    head = ["| Name and aliases | Default | Range | Effect |", "|---|---|---|---|"]
    tables = ["\n".join([f"### {group}\n", *head, *rows]) for group, rows in groups.items()]
    return "\n\n".join([PAGE.read_text(encoding="utf-8").partition(_MARK)[0] + _MARK, *tables]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(updated_page(), encoding="utf-8")
