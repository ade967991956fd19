"""The model that was loaded last, for a start that names none."""

import os
from pathlib import Path

from modules.loaders import files, hub
from modules.loaders.options import LoadOptions, usage
from modules.services import Services


def remember_model(services: Services, model: str | None) -> None:
    is_path = model and os.path.exists(Path(model).expanduser())
    services.preferences.set("last_model", str(Path(model).expanduser().absolute()) if model and is_path else model)


def last_model(services: Services) -> LoadOptions | None:
    """None if it is gone, or if a flag is about one particular model. Flags win over what was remembered for it."""
    flags, fields = services.options, LoadOptions.model_fields
    given = {name: value for name, value in flags if value != fields[name].default}
    name = services.preferences.get("last_model", None)
    if not name or any(option == "model" or usage(fields[option]).first_model_only for option in given):
        return None
    is_here = os.path.exists(name) or name in files.local_models(flags.model_dir)
    if not (is_here or ((on_hub := hub.HubName.parse(name)) and hub.cached(on_hub))):
        return None
    return services.options_for(name).changed(given)
