"""The page's settings have three layers: Tiller's defaults, then a preset, then the user's own changes."""

import json
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any

from modules.workspace.events import Json

# For these settings, the items of both layers apply. For any other, the user's value hides the preset's.
LISTS = ("banned_strings", "stop", "custom_token_bans", "bans", "ban_lists", "dials")


@dataclass(frozen=True)
class Layers:
    """Values are kept as JSON and unchecked, so those that this version does not know survive."""

    preset: str | None = None
    # The preset's values are copied when it is chosen, so that a change to its file cannot change a chat.
    preset_fields: Json = field(default_factory=dict)
    own: Json = field(default_factory=dict)  # None stands for Tiller's default, where the preset has another value.
    removed: Json = field(default_factory=dict)  # These are the items that the user took out of the preset's lists.

    @property
    def fields(self) -> Json:
        """The values that apply, over Tiller's defaults."""
        merged = self.preset_fields | self.own
        for name in self.preset_fields:
            if self._is_joined(name, own := self.own.get(name, [])):
                hidden = _keys(own) | _keys(self.removed.get(name))
                merged[name] = [*own, *(item for item in self.preset_fields[name] if _key(item) not in hidden)] or None
        return {name: value for name, value in merged.items() if value is not None}

    def changed(self, values: Json) -> "Layers":
        """Makes these values apply, by changing only the user's layer. None stands for Tiller's default."""
        own, removed = without(self.own, values), without(self.removed, values)
        for name, value in values.items():
            if self._is_joined(name, items := [] if value is None else value):
                # An item that the user had before the preset brought it too is still the user's.
                presets_only = set(map(_text, self.preset_fields[name])) - set(map(_text, _listed(self.own.get(name))))
                wanted = _keys(items)
                if added := [item for item in items if _text(item) not in presets_only]:
                    own[name] = added
                if gone := [item for item in self.preset_fields[name] if _key(item) not in wanted]:
                    removed[name] = gone
            elif value != self.preset_fields.get(name):
                own[name] = value
        return replace(self, own=own, removed=removed)

    def with_effect(self, fields: Json) -> "Layers":
        """Makes exactly `fields` apply. This separates settings that were stored as one flat set of values."""
        now = self.fields
        return self.changed({name: fields.get(name) for name in fields | now if fields.get(name) != now.get(name)})

    def on_preset(self, name: str | None, fields: Json, dropped: Container[str]) -> "Layers":
        """Swaps the preset. The user's changes stay, except for `dropped` and those that only undid the old preset."""
        own = {key: value for key, value in self.own.items() if key not in dropped and value is not None}
        return Layers(name, fields, own)

    def _is_joined(self, name: str, value: Any) -> bool:
        return name in LISTS and isinstance(self.preset_fields.get(name), list) and isinstance(value, list)


def without(fields: Json, names: Container[str]) -> Json:
    return {name: value for name, value in fields.items() if name not in names}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _key(item: Any) -> str:
    """Identifies an item of a list. A dial is the same dial at any strength."""
    return repr([item.get(key) or "" for key in ("toward", "away_from", "name")] if isinstance(item, dict) else item)


def _keys(items: Any) -> set[str]:
    return set(map(_key, _listed(items)))


def _text(item: Any) -> str:
    """Spells an item so that equal ones match, whether or not a dial's defaults are written out."""
    return json.dumps([_key(item), item.get("strength", 1.0)]) if isinstance(item, dict) else repr(item)
