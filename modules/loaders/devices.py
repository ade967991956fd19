"""Whether a model will run on a GPU, found without importing what would run it."""

import ctypes
import importlib.util
import os
import re
from pathlib import Path

from modules.loaders.options import LoadOptions


def has_cuda() -> bool:
    if not os.path.exists("/dev/kfd"):  # torch's builds for AMD call it CUDA too
        try:
            ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        except OSError:
            return False
    import torch

    return torch.cuda.is_available()


def _llama_cpp_has_gpu() -> bool:
    package = importlib.util.find_spec("llama_cpp")
    libraries = Path(package.origin).with_name("lib").glob("*") if package and package.origin else ()
    return any(re.search("ggml-(cuda|hip|metal|musa|opencl|sycl|vulkan)", path.name) for path in libraries)


def wants_gpu(path: Path, options: LoadOptions) -> bool:
    if options.device == "cpu" or (path.is_file() and options.gpu_layers == 0):
        return False
    if options.device != "auto":
        return True
    return options.gpu_layers > 0 or _llama_cpp_has_gpu() if path.is_file() else has_cuda()
