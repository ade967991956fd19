"""The GPUs of the installed llama.cpp, for the web process, which must not start their drivers itself."""

from contextlib import closing

from modules.loaders.llama_cpp.gpus import Gpu, find_gpus
from modules.loaders.planning.devices import llama_cpp_has_gpu
from modules.router.sandbox import Sandbox, SandboxFailed


def find_gpus_in_child() -> list[Gpu]:
    """It takes about a second. There are none if llama.cpp is missing, is built for the CPU, or does not load."""
    if not llama_cpp_has_gpu():
        return []
    with closing(Sandbox(find_gpus)) as child:
        try:
            return child()
        except (SandboxFailed, OSError, RuntimeError):  # llama-cpp-python wraps a library's failure in the last
            return []
