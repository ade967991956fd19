"""Whether a model will run on a GPU, found without importing what would run it."""

import ctypes
import importlib.util
import os
import re
from pathlib import Path

from modules.hardware.gpus import is_apple_silicon
from modules.loaders.options import LoadOptions


def has_cuda() -> bool:
    if not os.path.exists("/dev/kfd"):  # This file belongs to AMD's driver, which torch also calls CUDA.
        try:
            ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        except OSError:
            return False
    import torch

    return torch.cuda.is_available()


def llama_cpp_has_gpu() -> bool:
    package = importlib.util.find_spec("llama_cpp")
    libraries = Path(package.origin).with_name("lib").glob("*") if package and package.origin else ()
    return any(re.search("ggml-(cuda|hip|metal|musa|opencl|sycl|vulkan)", path.name) for path in libraries)


def torch_device(options: LoadOptions) -> str:
    if options.device != "auto":
        return options.device
    if options.quantize == "int8":
        return "cpu"
    return "mps" if is_apple_silicon() and _has_mps() else "cuda" if has_cuda() else "cpu"


def _has_mps() -> bool:
    import torch

    return torch.backends.mps.is_available()


def wants_gpu(path: Path, options: LoadOptions) -> bool:
    if not path.is_file():
        return torch_device(options) != "cpu"
    if options.device == "cpu" or options.gpu_layers == 0:
        return False
    return options.device != "auto" or options.gpu_layers > 0 or llama_cpp_has_gpu()
