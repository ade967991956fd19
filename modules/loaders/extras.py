"""The optional packages that some loaders need. `modules.setup` imports this, so it uses no others."""

import importlib
import importlib.util
import sys
from types import ModuleType

from modules.errors import LoadError
from modules.hardware.llama_libraries import prepare_libraries

_MODULES = {"gguf": "llama_cpp", "exl2": "exllamav2", "nf4": "bitsandbytes", "lora": "peft", "ray": "ray"}
# The server exits with one of these to tell `start.py` what to install.
EXIT_CODES = {extra: 80 + place for place, extra in enumerate(_MODULES)}
EXL2_NEEDS = "ExLlamaV2 compiles its kernels at its first use, with the CUDA toolkit's nvcc and a C++ compiler."


class MissingExtra(LoadError):
    def __init__(self, extra: str) -> None:
        self.extra = extra
        super().__init__(extra)

    def __str__(self) -> str:
        message = f"This needs the {self.extra} extra. {_how_to_install(self.extra)}."
        return f"{message} {EXL2_NEEDS}" if self.extra == "exl2" else message


class BrokenLlamaCpp(LoadError, RuntimeError):
    """llama.cpp is installed and its libraries do not load, as when its GPU's driver has been removed."""


def _how_to_install(extra: str) -> str:
    return f"Run `python start.py install {extra}`, or `tiller install {extra}` if pip installed Tiller"


def import_extra(extra: str, submodule: str = "") -> ModuleType:
    if importlib.util.find_spec(_MODULES[extra]) is None:
        raise MissingExtra(extra)
    if extra == "gguf" and "llama_cpp" not in sys.modules:
        _import_llama_cpp()
    return importlib.import_module(f"{_MODULES[extra]}.{submodule}".rstrip("."))


def _import_llama_cpp() -> None:
    prepare_libraries()
    try:
        importlib.import_module("llama_cpp")
    except (OSError, RuntimeError) as error:
        # The cause has the last line to itself, because that line is what the trial of a build reports.
        raise BrokenLlamaCpp(f"llama.cpp does not load. {_how_to_install('gguf')}.\n{error}") from None
