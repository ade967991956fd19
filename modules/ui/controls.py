"""Builds a Gradio control for each setting, and converts between control values and setting values."""

import json
import re
from collections.abc import Mapping
from typing import Any

import gradio as gr
from pydantic.fields import FieldInfo

from modules.settings import Dial, bounds, choices, label, listing
from modules.workspace.events import Json
from modules.workspace.settings import SettingsBook

_ONE_PER_LINE = ("stop", "banned_strings", "bans", "ban_lists")
_MULTILINE = (*_ONE_PER_LINE, "grammar_string", "json_schema", "negative_prompt")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\"}


def _slider(field: FieldInfo) -> tuple[float, float, float] | None:
    """Returns a setting's slider range and step. An extension's number gets a slider if it has both bounds."""
    limits = bounds(field)
    if listing(field).group == "Extensions" and field.annotation in (int, float) and {"ge", "le"} <= limits.keys():
        return limits["ge"], limits["le"], 1 if field.annotation is int else 0.01
    return listing(field).slider


def _has_lines(name: str, field: FieldInfo | None) -> bool:
    return name in _ONE_PER_LINE and field is not None


def _help(name: str, field: FieldInfo) -> str:
    return (field.description or "") + " One on each line; write \\n for a line break." * _has_lines(name, field)


def control_for(name: str, field: FieldInfo) -> Any:
    value = _to_ui(name, field, field.get_default(call_default_factory=True))
    common = {
        "value": value,
        "label": label(name, field),
        "info": f"`{name}` {_help(name, field)}",
        "elem_id": f"setting-{name}",
        "interactive": True,
    }
    if field.annotation is bool:
        return gr.Checkbox(**common)
    if slider := _slider(field):
        return gr.Slider(slider[0], slider[1], step=slider[2], **common)
    if listed := choices(field.annotation):
        return gr.Dropdown([("default", ""), *listed] if field.default is None else listed, **common)
    return gr.Textbox(lines=2 if name in _MULTILINE else 1, max_lines=8, **common)


def _to_ui(name: str, field: FieldInfo, value: Any) -> Any:
    if field.annotation is bool or _slider(field):
        return value
    if _has_lines(name, field):
        return "\n".join(re.sub(r"[\n\t\r\\]", lambda found: json.dumps(found[0])[1:-1], item) for item in value)
    if name == "dry_sequence_breakers":
        return json.dumps(list(value), ensure_ascii=False)[1:-1]
    if isinstance(value, tuple) and value and isinstance(value[0], Dial):
        return json.dumps([dial.model_dump(exclude_defaults=True) for dial in value], ensure_ascii=False)
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return (
        "" if value in (None, {}) else json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value)
    )


def field_hints(fields: Mapping[str, FieldInfo]) -> dict[str, Json]:
    """Returns each setting's label, help text and slider range, which the page's scripts need to draw controls."""
    return {
        name: {"label": label(name, field), "help": _help(name, field), "slider": _slider(field)}
        for name, field in fields.items()
    }


def _from_ui(name: str, field: FieldInfo | None, value: Any) -> Any:
    """Converts a control's value to a setting's. An empty box means the default, unless "" is a valid value."""
    if _has_lines(name, field) and isinstance(value, str):
        return [re.sub(r"\\([ntr\\])", lambda found: _ESCAPES[found[1]], line) for line in value.split("\n")]
    return value if value != "" or name == "dry_sequence_breakers" or (field and field.annotation is str) else None


class SettingsView:
    """Reads and changes settings in the form that the page's controls use."""

    def __init__(self, book: SettingsBook) -> None:
        self._book = book

    def view(self, id: int) -> Json:
        view = self._book.view(id)
        settings = view.pop("settings")
        fields = type(settings).model_fields
        return view | {"values": {name: _to_ui(name, each, getattr(settings, name)) for name, each in fields.items()}}

    def change(self, id: int, name: str, value: Any) -> Json:
        self._book.change(id, {name: _from_ui(name, self._book.model.model_fields.get(name), value)})
        return self.view(id)
