"""Presets: YAML files of settings, shipped or saved. Other apps' files read as they are."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from modules.errors import BadRequest, StorageError, suggestion
from modules.sampling.effects import foreign_fields
from modules.settings import Settings, split_fields, validated
from modules.store import files
from modules.store.sillytavern_presets import translate

FORMAT_VERSION = 1
_VERSION_KEY = "tiller_preset"
_SUFFIXES = (".yaml", ".yml", ".json")


@dataclass(frozen=True)
class Preset:
    fields: dict[str, Any]  # checked, under their own names
    warnings: list[str]


def parse_preset(data: bytes, name: str, model: type[Settings]) -> Preset:
    content = files.parse_data(files.decode_text(data), name)
    if content is None:
        raise StorageError(f"{name} is empty.")
    if not isinstance(content, dict):
        raise StorageError(f"{name} should hold settings, one `name: value` on each line.")
    content = {key.strip().lower().replace(" ", "_").replace("-", "_"): value for key, value in content.items()}
    files.check_version(name, _VERSION_KEY, content.pop(_VERSION_KEY, FORMAT_VERSION), FORMAT_VERSION)
    warnings = translate(content)
    known, others = split_fields(model, content)
    try:
        settings = validated(model, known)
    except BadRequest as error:
        raise StorageError(f"{name}: {error}") from None
    warnings += [f"{ignored.setting} is left out: {ignored.why}" for ignored in foreign_fields(others, model)]
    return Preset(settings.model_dump(mode="json", include=set(known)), [f"{name}: {warning}" for warning in warnings])


def preset_text(fields: Mapping[str, Any]) -> str:
    return yaml.safe_dump({_VERSION_KEY: FORMAT_VERSION, **fields}, sort_keys=False, allow_unicode=True)


class Presets:
    """A saved preset hides a shipped one of the same name. Names ignore letter case."""

    def __init__(self, shipped: Path, saved: Path, model: type[Settings]) -> None:
        self._shipped, self._saved, self._model = shipped, saved, model

    def names(self) -> list[str]:
        return [path.stem for _, path in sorted(self._paths().items())]

    def read(self, name: str) -> Preset:
        paths = self._paths()
        path = paths.get(files.check_name("preset", name).casefold())
        if path is None:
            raise BadRequest("preset", f"there is none named {name!r}{suggestion(name, self.names())}")
        return parse_preset(files.read_bytes(path), path.name, self._model)

    def save(self, name: str, fields: Mapping[str, Any]) -> None:
        existing = self._paths().get(files.check_name("preset", name).casefold())
        is_own_yaml = existing is not None and existing.parent == self._saved and existing.suffix.lower() != ".json"
        files.write_atomically(
            existing if existing and is_own_yaml else self._saved / f"{name}.yaml", preset_text(fields)
        )

    def import_file(self, data: bytes, file_name: str) -> tuple[str, Preset]:
        """Saves it under the file's name, with a number added if that is taken."""
        preset, path = parse_preset(data, file_name, self._model), Path(file_name)
        taken = self._paths()
        name = next(
            n for k in range(1, len(taken) + 2) if (n := path.stem + (f" {k}" if k > 1 else "")).casefold() not in taken
        )
        self.save(name, preset.fields)
        return name, preset

    def _paths(self) -> dict[str, Path]:
        folders = [folder for folder in (self._shipped, self._saved) if folder.is_dir()]
        paths = [path for folder in folders for path in sorted(folder.iterdir()) if path.suffix.lower() in _SUFFIXES]
        return {path.stem.casefold(): path for path in paths}
