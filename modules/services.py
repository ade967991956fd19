"""What the page, the API and the command line all work with."""

import asyncio
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from modules.errors import BadRequest, StorageError
from modules.loaders import files
from modules.loaders.contract import Loader, LoadOptions, ModelInfo
from modules.router.router import Router
from modules.router.what_if import WhatIf
from modules.sampling import effects
from modules.settings import Settings, split_fields, validated
from modules.store.database import Database
from modules.store.preferences import Preferences
from modules.store.presets import Presets

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Reading:
    settings: Settings
    ignored: list[effects.Ignored]
    warnings: list[str]


class Services:
    def __init__(
        self, router: Router, data_folder: Path, options: LoadOptions, open_model: Callable[[LoadOptions], Loader]
    ) -> None:
        self.router, self.data_folder, self.options, self._open_model = router, data_folder, options, open_model
        self.loaded = options
        self.extensions = router.extensions
        self.presets = Presets(ROOT / "presets", data_folder / "presets", self.extensions.settings_model)
        self.what_if = WhatIf(router)

    @cached_property
    def database(self) -> Database:
        return Database(self.data_folder / "tiller.db")

    @property
    def preferences(self) -> Preferences:
        return Preferences(self.database)

    def read_settings(self, fields: Mapping[str, Any], preset: str | None = None) -> Reading:
        """Explicit fields win over the preset's."""
        model = self.extensions.settings_model
        known, others = split_fields(model, fields)
        warnings = []
        if preset:
            try:
                stored = self.presets.read(preset)
            except StorageError as error:
                raise BadRequest("preset", str(error)) from None
            known, warnings = stored.fields | known, stored.warnings
        settings = validated(model, known)
        ignored = effects.overridden(settings, self.extensions.stage_kinds) + effects.foreign_fields(others, model)
        return Reading(settings, ignored, warnings)

    async def model_names(self) -> list[str]:
        """The models that are on this machine."""
        return await asyncio.to_thread(lambda: files.local_models(self.options.model_dir) + files.downloaded_models())

    def options_for(self, model: str) -> LoadOptions:
        """With what was remembered for it. Flags that were meant for the first model do not carry over."""
        options = self.options
        if model != options.model:
            speculate = "auto" if options.speculate == "draft" else options.speculate
            plain: dict[str, Any] = {"loader": "auto", "quantize": "auto", "lora": None, "draft_model": None}
            options = dataclasses.replace(options, model=model, speculate=speculate, **plain)
        return dataclasses.replace(options, **self.preferences.get(f"model/{model}", {}))

    async def load(self, options: LoadOptions) -> ModelInfo:
        self.loaded = options
        draft = dataclasses.replace(options, model=options.draft_model, loader="auto", quantize="auto", lora=None)
        open_draft_model = partial(self._open_model, draft) if draft.model else None
        return await self.router.load(partial(self._open_model, options), open_draft_model, options.speculate)
