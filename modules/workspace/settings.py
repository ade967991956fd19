"""Stores the page's settings. All documents share one set, unless they have their own."""

import json
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from typing import Any

from modules.errors import BadRequest, Stale, TillerError
from modules.router.loaded_model import LoadedModel
from modules.sampling import stages
from modules.services import ParsedSettings, Services
from modules.settings import Settings, listing
from modules.store.presets import RECOMMENDED, preset_text
from modules.workspace.events import Events, Json

SHARED = 0
_LONGEST_SHOWN = 200
_FIRST_PRESET = "Balanced"
_SAMPLING_GROUPS = ("Common", "Repetition", "DRY", "Creativity", "Truncation", "Steering", "Order")
_NOT_SAMPLING = ("max_tokens", "seed", "negative_prompt", "guidance_scale", "dials")
_ADDED_TO = ("banned_strings", "stop", "custom_token_bans", "bans", "ban_lists")


@dataclass(frozen=True)
class Stored:
    scope: int  # SHARED, or the id of the document that owns these settings
    fields: Json  # the values that differ from the defaults, including any that this version does not know
    preset: str | None
    revision: int


class SettingsBook:
    def __init__(self, services: Services, events: Events) -> None:
        self._services, self._events, self._presets = services, events, services.presets
        self._database = services.database

    @property
    def model(self) -> type[Settings]:
        return self._services.extensions.settings_model

    @property
    def _sampling(self) -> set[str]:
        fields = self.model.model_fields.items()
        return {name for name, field in fields if listing(field).group in _SAMPLING_GROUPS} - {*_NOT_SAMPLING}

    def stored(self, document: int) -> Stored:
        """Returns a document's stored settings. Until the user changes one, they follow the model's recommendations."""
        statement = "SELECT scope, fields, preset, revision FROM settings WHERE scope IN (?, ?) ORDER BY scope DESC"
        for scope, fields, preset, revision in self._database.rows(statement, document, SHARED):
            return Stored(scope, json.loads(fields), preset, revision)
        preset = RECOMMENDED if RECOMMENDED in self._presets.names() else _FIRST_PRESET
        return Stored(SHARED, self._preset_fields(preset) or {}, preset, 0)

    def read(
        self, fields: Mapping[str, Any], model: LoadedModel | None = None
    ) -> tuple[ParsedSettings, dict[str, str]]:
        """Parses stored fields. Invalid ones are left out, and the second result says what is wrong with each."""
        known = {name: fields[name] for name in fields if name in self.model.model_fields}
        problems: dict[str, str] = {}
        while True:
            try:
                return self._services.read_settings(known, model=model), problems
            except BadRequest as error:
                if known.pop(error.field, None) is None:
                    raise
                value = _shown(fields[error.field])
                problems[error.field] = f"The saved value {value} is kept, but not used: it {error.problem}."

    def settings(self, document: int, fixed: Mapping[str, Any] | None = None) -> Settings:
        return self.read({**self.stored(document).fields, **(fixed or {})})[0].settings

    def view(self, id: int) -> Json:
        stored, kinds = self.stored(id), self._services.extensions.stage_kinds
        parsed, problems = self.read(stored.fields, self._services.router.loaded_model)
        settings, names = parsed.settings, self._presets.names()
        running, preset = stages.running(kinds, settings), self._preset_fields(stored.preset)
        chosen = None if preset is None else self.read(self._with_preset(stored.fields, preset))[0].settings
        return {
            "is_own": stored.scope != SHARED,
            "revision": stored.revision,
            "settings": settings,
            "notes": {each.setting: f"No effect: {each.why}" for each in parsed.ignored} | problems,
            "order": [
                (kind.name, kind in running)
                for kind in stages.in_order(kinds, settings)
                if kind.name not in stages.STEERING
            ],
            "presets": names,
            "preset": None if preset is None else stored.preset,
            "is_preset_changed": chosen not in (None, settings),
            "is_preset_own": self._presets.is_saved(stored.preset or ""),
        }

    def change(self, id: int, fields: Mapping[str, Any]) -> None:
        """Changes only the given fields, so that a stale tab cannot undo another's changes. None resets a field."""
        for name in fields.keys() - self.model.model_fields.keys():
            raise BadRequest(name, "is no setting here; reload the page")
        checked = self._services.read_settings(fields).settings.model_dump(mode="json", exclude_defaults=True)
        self._update(id, lambda old: replace(old, fields=_without(old.fields, fields) | checked))

    def ban(self, id: int, phrase: str) -> None:
        with self._database.transaction():
            self.change(id, {"banned_strings": list(dict.fromkeys([*self.settings(id).banned_strings, phrase]))})

    def remove_everywhere(self, name: str, is_gone: Callable[[Any], bool]) -> None:
        """Removes the matching items from the list setting `name`, in the shared settings and every document's."""
        with self._database.transaction():
            for (scope,) in self._database.rows("SELECT scope FROM settings"):
                if any(map(is_gone, items := self._items(self.stored(scope).fields, name))):
                    self.change(scope, {name: [item for item in items if not is_gone(item)]})

    def set_own(self, id: int, is_own: bool) -> None:
        """Gives a document its own settings, copied from the shared ones, or returns it to the shared ones."""
        if id == SHARED:
            raise BadRequest("settings", "open a chat or a notebook first")
        if is_own:
            self._update(id, lambda old: replace(old, scope=id))
        else:
            self._database.write("DELETE FROM settings WHERE scope = ?", id)
            self._events.publish("settings")

    def own_fields(self, document: int) -> Json | None:
        return stored.fields if (stored := self.stored(document)).scope == document else None

    def adopt(self, document: int, fields: object) -> None:
        """Gives a document the settings of an import or of another document, if that had its own."""
        if isinstance(fields, dict):
            self._update(document, lambda _: Stored(document, fields, None, 0))

    def choose_preset(self, id: int, name: str) -> Json:
        """Applies a preset. Returns its warnings, and what `put_back` needs to undo it."""
        with self._database.transaction():
            preset, old = self._presets.read(name), self.stored(id)
            fields = self._with_preset(old.fields, preset.fields)
            self._update(id, lambda _: replace(old, fields=fields, preset=name))
        changed = {key: old.fields.get(key) for key in old.fields | fields if old.fields.get(key) != fields.get(key)}
        # Invalid old values have been set aside, and `change` would refuse to restore them.
        changed |= dict.fromkeys(self._unusable(changed))
        return {"warnings": preset.warnings, "before": {"fields": changed, "preset": old.preset}}

    def put_back(self, id: int, fields: Mapping[str, Any], preset: str | None) -> None:
        with self._database.transaction():
            self.change(id, fields)
            self._update(id, lambda old: replace(old, preset=preset))

    def save_preset(self, id: int, name: str, with_rules: bool = False, replaces: bool = False) -> None:
        name, fields = name.strip(), self._as_preset(id, with_rules)
        if not replaces and name.casefold() in map(str.casefold, self._presets.names()):
            raise Stale(f"There is a preset named {name} already.")
        self._presets.save(name, fields)
        saved_as = next(each for each in self._presets.names() if each.casefold() == name.casefold())
        self._update(id, lambda old: replace(old, preset=saved_as))

    def rename_preset(self, name: str, new_name: str) -> None:
        self._presets.rename(name, new_name.strip())
        self._database.write("UPDATE settings SET preset = ? WHERE preset = ?", new_name.strip(), name)
        self._events.publish("settings")

    def delete_preset(self, name: str) -> None:
        self._presets.delete(name)
        self._events.publish("settings")

    def import_preset(self, id: int, data: bytes, name: str) -> Json:
        saved_as, preset = self._presets.import_file(data, name)
        self.choose_preset(id, saved_as)
        return {"warnings": preset.warnings}

    def export_preset(self, id: int) -> str:
        return preset_text(self._as_preset(id, with_rules=True))

    def _as_preset(self, document: int, with_rules: bool) -> Json:
        fields = self.settings(document).model_dump(mode="json", exclude_defaults=True)
        # A preset never names ban lists, since it may be used on a machine that lacks them.
        left_out = {"ban_lists"} if with_rules else Settings.model_fields.keys() - self._sampling
        return _without(fields, left_out)

    def _with_preset(self, fields: Json, preset: Json) -> Json:
        """Merges in a preset. It replaces all sampling settings and any others it names, but only extends lists."""
        lists = {
            name: list(dict.fromkeys([*self._items(fields, name), *preset[name]]))
            for name in _ADDED_TO
            if name in preset
        }
        return _without(fields, self._sampling) | preset | lists

    def _items(self, fields: Json, name: str) -> list[Any]:
        """The items of a setting that is a list. A stored value that cannot be used has none."""
        settings = self.read({name: fields.get(name)})[0].settings
        return settings.model_dump(mode="json", include={name})[name]

    def _unusable(self, fields: Json) -> Json:
        """Returns the stored values that are not valid for their setting in this version."""
        return {name: fields[name] for name in self.read(fields)[1]}

    def _preset_fields(self, name: str | None) -> Json | None:
        """Returns a preset's fields, or None if it is missing or damaged."""
        try:
            return self._presets.read(name).fields if name else None
        except TillerError:
            return None

    def _update(self, document: int, change: Callable[[Stored], Stored]) -> None:
        """Stores changed settings. An invalid value that is replaced is kept under another name, so it is not lost."""
        with self._database.transaction():
            new = change(old := self.stored(document))
            replaced = {name: value for name, value in old.fields.items() if new.fields.get(name) != value}
            unusable = self._unusable(replaced) if new.scope == old.scope else {}
            fields = new.fields | {f"{name} (set aside)": value for name, value in unusable.items()}
            statement = "INSERT OR REPLACE INTO settings VALUES (?, ?, ?, ?)"
            self._database.write(statement, new.scope, json.dumps(fields), new.preset, new.revision + 1)
        self._events.publish("settings")


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}…"


def _without(fields: Json, names: Container[str]) -> Json:
    return {name: value for name, value in fields.items() if name not in names}
