"""A Gradio control for each setting, and the way from their values to the settings' fields and back."""

import json
import re
from collections.abc import Mapping
from typing import Any

import gradio as gr
from pydantic.fields import FieldInfo

from modules.settings import Settings, bounds, choices, listing

_ONE_A_LINE = ("stop", "banned_strings")
_LONG = (*_ONE_A_LINE, "grammar_string", "json_schema", "negative_prompt")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\"}


def _slider(field: FieldInfo) -> tuple[float, float, float] | None:
    """An extension's number gets a slider if it has both bounds."""
    limits = bounds(field)
    if listing(field).group == "Extensions" and field.annotation in (int, float) and {"ge", "le"} <= limits.keys():
        return limits["ge"], limits["le"], 1 if field.annotation is int else 0.01
    return listing(field).slider


def control_for(name: str, field: FieldInfo) -> Any:
    value = _shown(name, field, field.get_default(call_default_factory=True))
    help_text = (field.description or "") + (
        " One on each line; write \\\\n for a line break." if name in _ONE_A_LINE else ""
    )
    common = {"value": value, "label": name, "info": help_text, "elem_id": f"setting-{name}", "interactive": True}
    if field.annotation is bool:
        return gr.Checkbox(**common)
    if slider := _slider(field):
        return gr.Slider(slider[0], slider[1], step=slider[2], **common)
    if listed := choices(field.annotation):
        return gr.Dropdown([("default", ""), *listed] if field.default is None else listed, **common)
    return gr.Textbox(lines=2 if name in _LONG else 1, max_lines=8, **common)


def _shown(name: str, field: FieldInfo, value: Any) -> Any:
    if field.annotation is bool or _slider(field):
        return value
    if name in _ONE_A_LINE:
        return "\n".join(re.sub(r"[\n\t\r\\]", lambda found: json.dumps(found[0])[1:-1], item) for item in value)
    if name == "dry_sequence_breakers":
        return json.dumps(list(value), ensure_ascii=False)[1:-1]
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return (
        "" if value in (None, {}) else json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value)
    )


def control_updates(settings: Settings) -> list[Any]:
    """A slider's range grows to hold the value."""
    updates = []
    for name, field in type(settings).model_fields.items():
        value, slider = _shown(name, field, getattr(settings, name)), _slider(field)
        reach = {"minimum": min(slider[0], value), "maximum": max(slider[1], value)} if slider else {}
        updates.append(gr.update(value=value, **reach))
    return updates


def fields_from(values: Mapping[str, Any], model: type[Settings]) -> dict[str, Any]:
    fields = {}
    for name, value in values.items():
        if name in _ONE_A_LINE and isinstance(value, str):
            fields[name] = [
                re.sub(r"\\([ntr\\])", lambda found: _ESCAPES[found[1]], line) for line in value.split("\n")
            ]
        elif name in model.model_fields and (
            value != "" or name == "dry_sequence_breakers" or model.model_fields[name].annotation is str
        ):
            fields[name] = value
    return fields
