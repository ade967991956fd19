"""The families that a `ModelSpec` can describe. `docs/families.md` says how to add one."""

import importlib
import pkgutil

from modules.models.family import Family


def all_families() -> list[type[Family]]:
    modules = [importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]
    classes = (each for module in modules for each in vars(module).values() if isinstance(each, type))
    return list(
        dict.fromkeys(each for each in classes if issubclass(each, Family) and (each.model_type or each.architecture))
    )
