"""The optional packages that some loaders need. `start.py` imports this, so it uses no others."""

import importlib
import importlib.util
from types import ModuleType

from modules.errors import LoadError

_MODULES = {"gguf": "llama_cpp", "exl2": "exllamav2", "nf4": "bitsandbytes", "lora": "peft", "ray": "ray"}
# The server exits with one of these to tell `start.py` what to install.
EXIT_CODES = {extra: 80 + place for place, extra in enumerate(_MODULES)}


class MissingExtra(LoadError):
    def __init__(self, extra: str) -> None:
        self.extra = extra
        super().__init__(extra)

    def __str__(self) -> str:
        return (
            f"This needs the {self.extra} extra. Run `python start.py install {self.extra}`, "
            f'or `pip install ".[{self.extra}]"` in Tiller\'s folder.'
        )


def import_extra(extra: str, submodule: str = "") -> ModuleType:
    if importlib.util.find_spec(_MODULES[extra]) is None:
        raise MissingExtra(extra)
    return importlib.import_module(f"{_MODULES[extra]}.{submodule}".rstrip("."))
