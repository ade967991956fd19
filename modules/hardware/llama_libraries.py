"""Lets llama.cpp find the libraries that its wheels leave out. `modules.setup` imports this, so it uses no packages."""

import ctypes
import importlib.util
import os
import sys
from contextlib import suppress
from pathlib import Path

_CUDA_VERSIONS = (12, 13)
_CUDA_LIBRARIES = ("cudart", "cublasLt", "cublas")  # The last needs the one before it.
# On Windows torch has its own copies. They come first, since a process can hold only one library of each name.
_CUDA_FOLDERS = ("torch/lib", "nvidia/*/lib", "nvidia/*/bin", "nvidia/*/bin/x86_64")


def find_cuda_libraries(version: int) -> list[Path]:
    """CUDA's run-time libraries among the installed packages, in the order to load them. Empty if any is missing."""
    found = []
    for library in _CUDA_LIBRARIES:
        name = f"{library}64_{version}.dll" if os.name == "nt" else f"lib{library}.so.{version}"
        copies = (path for folder in _CUDA_FOLDERS for site in sys.path for path in Path(site).glob(f"{folder}/{name}"))
        if (path := next(copies, None)) is None:
            return []
        found.append(path)
    return found


def prepare_libraries() -> None:
    """Call it before llama_cpp is imported. The system's loader then takes the libraries that are already loaded."""
    if os.name == "nt":
        # llama_cpp fails if these name a folder that is gone, and uninstallers leave them behind.
        for variable in ("CUDA_PATH", "HIP_PATH"):
            if not all(Path(os.environ.get(variable, ""), folder).is_dir() for folder in ("bin", "lib")):
                os.environ.pop(variable, None)
    package = importlib.util.find_spec("llama_cpp")
    if package and package.origin and any(Path(package.origin).with_name("lib").glob("*ggml-cuda*")):
        for version in _CUDA_VERSIONS:
            for path in find_cuda_libraries(version):
                with suppress(OSError):  # If llama.cpp needs this one, its own error will name it.
                    ctypes.CDLL(str(path.absolute()))
