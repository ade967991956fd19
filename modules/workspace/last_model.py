"""Remembers the last loaded model, so that a start without a model flag loads it again."""

import os
from pathlib import Path

from modules.hub import locating
from modules.hub.destinations import find_downloaded
from modules.hub.repositories import HubName
from modules.loaders.options import LoadOptions
from modules.services import Services


def remember_model(services: Services, model: str | None) -> None:
    is_path = model and os.path.exists(Path(model).expanduser())
    services.preferences.set("last_model", str(Path(model).expanduser().absolute()) if model and is_path else model)


def last_model(services: Services) -> LoadOptions | None:
    """Returns the last model's options, with the flags on top. None means it is gone or the flags name a model."""
    flags, fields = services.options, LoadOptions.model_fields
    name = services.preferences.get("last_model", None)
    if not name or _names_a_model(flags):
        return None
    is_here = os.path.exists(name) or name in locating.local_models(flags.model_dir)
    models_folder = Path(flags.model_dir) if flags.model_dir else None
    if not (is_here or ((on_hub := HubName.parse(name)) and find_downloaded(on_hub, models_folder))):
        return None
    given = {option: value for option, value in flags if value != fields[option].default}
    return services.options_for(name).changed(given | {"model": name})


def _names_a_model(flags: LoadOptions) -> bool:
    """Whether the flags imply a model. An adapter, a projector or a draft model does, since each fits only one."""
    return bool(flags.model or flags.lora or flags.mmproj or (flags.draft_model and not flags.refuses_draft_model))
