"""The GPUs that the installed llama.cpp can use, whoever made them."""

import ctypes
from typing import Any, NamedTuple

from modules.loaders.extras import import_extra
from modules.loaders.llama_cpp.log import captured_log

_GPU, _INTEGRATED_GPU = 1, 2  # ggml's kinds of device


class Gpu(NamedTuple):
    name: str  # the driver's name for the GPU
    backend_name: str  # llama.cpp's name for the GPU, such as CUDA0 or Vulkan1
    free_bytes: int
    total_bytes: int
    is_integrated: bool = False  # ggml does not count Apple's GPU as integrated.


def ggml_function(name: str, result: Any, *arguments: Any) -> Any:
    """llama-cpp-python binds few of ggml's own functions. They lie in two libraries."""
    folder, loading = import_extra("gguf", "_ggml").libggml_base_path, import_extra("gguf", "_ctypes_extensions")
    libraries = (loading.load_shared_library(library, folder) for library in ("ggml-base", "ggml"))
    return ctypes.CFUNCTYPE(result, *arguments)((name, next(each for each in libraries if hasattr(each, name))))


def device_handle(gpu: Gpu) -> int:
    return ggml_function("ggml_backend_dev_by_name", ctypes.c_void_p, ctypes.c_char_p)(gpu.backend_name.encode())


def find_gpus() -> list[Gpu]:
    """Graphics built into the processor count only if there is no card. This starts the driver, which takes memory."""
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    by_kind: dict[int, list[Gpu]] = {_GPU: [], _INTEGRATED_GPU: []}
    with captured_log():
        for index in range(ggml_function("ggml_backend_dev_count", size)()):
            device = ggml_function("ggml_backend_dev_get", pointer, size)(index)
            if (kind := ggml_function("ggml_backend_dev_type", ctypes.c_int, pointer)(device)) not in by_kind:
                continue
            name, backend_name = (
                ggml_function(f"ggml_backend_dev_{what}", ctypes.c_char_p, pointer)(device).decode(errors="replace")
                for what in ("description", "name")
            )
            free, total = size(), size()
            ask_memory = ggml_function("ggml_backend_dev_memory", None, pointer, pointer, pointer)
            ask_memory(device, ctypes.byref(free), ctypes.byref(total))
            by_kind[kind].append(Gpu(name.strip(), backend_name, free.value, total.value, kind == _INTEGRATED_GPU))
    return by_kind[_GPU] or by_kind[_INTEGRATED_GPU]
