"""Lists llama.cpp's GPUs in a child process, because the web process must not initialise their drivers."""

from contextlib import closing

from modules.loaders.llama_cpp.gpus import Gpu, find_gpus
from modules.loaders.planning.devices import llama_cpp_has_gpu
from modules.router.sandbox import Sandbox, SandboxFailed


def find_gpus_in_child() -> list[Gpu]:
    """Takes about a second. The list is empty if llama.cpp is missing, is built for the CPU, or does not load."""
    if not llama_cpp_has_gpu():
        return []
    with closing(Sandbox(find_gpus)) as child:
        try:
            return child()
        # llama-cpp-python raises RuntimeError if its library fails to load.
        except (SandboxFailed, OSError, RuntimeError):
            return []
