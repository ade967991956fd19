"""The command `doctor`: a report on the machine and its back ends, which is safe to paste in public."""

import argparse
import getpass
import importlib.metadata
import importlib.util
import os
import platform
import re
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import psutil

from modules.loaders.contract import Logits
from modules.loaders.diagnostics import tiny_model
from modules.loaders.opening import open_model
from modules.loaders.options import LoadOptions
from modules.loaders.planning.devices import torch_device
from modules.native import cpu
from modules.router.gpus import find_gpus_in_child
from modules.router.sandbox import Sandbox, SandboxFailed
from modules.setup.builds import advice, llama_builds
from modules.setup.machine import Machine, find_machine
from modules.setup.record import read_record

_PACKAGES = ("torch", "transformers", "numba", "llama-cpp-python", "triton", "triton-windows")


def doctor_command(arguments: list[str]) -> int:
    description = "Prints what Tiller finds on this machine, and tries each way of running a model on a tiny one."
    argparse.ArgumentParser("tiller doctor", description=description).parse_args(arguments)
    machine, has_failed = find_machine(), False
    for heading, lines in (("Found", _found(machine)), ("Chosen", _chosen(machine))):
        print(heading, *(f"  {without_names(line)}" for line in lines), sep="\n", flush=True)
    print("Tried on a tiny random model (the first time, compiling takes a minute or two)", flush=True)
    # Windows cannot delete a file that is still mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for is_right, line in _trials(Path(folder)):
            print(f"  {'ok    ' if is_right else 'FAILED'} {without_names(line)}", flush=True)
            has_failed |= not is_right
    print("Something does not work. Please put this report into a bug report." if has_failed else "Everything works.")
    return int(has_failed)


def without_names(text: str) -> str:
    """Removes the user's name and home folder, which a library's error message may contain."""
    text = text.replace(str(Path.home()), "~") if len(Path.home().parts) > 1 else text
    with suppress(OSError, KeyError):  # A container's user may have no name.
        text = re.sub(rf"(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])", "USER", text, flags=re.IGNORECASE)
    return text


def _found(machine: Machine) -> Iterator[str]:
    extensions = [name for name in ("AVX2", "AVX512", "VNNI") if getattr(cpu, name)]
    memory = psutil.virtual_memory()
    yield f"System: {machine.system} {platform.release()} on {machine.processor}, Python {platform.python_version()}"
    yield f"Processor: {psutil.cpu_count(logical=False)} cores, with {', '.join(extensions) or 'no AVX2'}"
    yield f"Memory: {memory.total / 1e9:.1f} GB, of which {memory.available / 1e9:.1f} GB is free"
    for each in machine.graphics:
        size = "built in" if each.is_built_in else each.memory_bytes and f"{each.memory_bytes / 1e9:.1f} GB"
        yield "Graphics: " + ", ".join(filter(None, (each.name, size or "", each.driver and f"driver {each.driver}")))
    if not machine.graphics:
        yield "Graphics: the system lists none"
    for gpu in find_gpus_in_child():
        yield f"llama.cpp's {gpu.backend_name}: {gpu.name}, with {gpu.free_bytes / 1e9:.1f} GB free"
    installed = []
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            installed.append(f"{package} {importlib.metadata.version(package)}")
    yield f"Packages: {', '.join(installed)}"


def _chosen(machine: Machine) -> Iterator[str]:
    yield f"Threads: {LoadOptions().thread_count}, one for each performance core that Tiller may use"
    reasons, record = {build.name: build.reason for build in llama_builds(machine)}, read_record()
    if importlib.util.find_spec("llama_cpp") is None:
        yield "llama.cpp: not installed. `tiller install gguf` installs it."
    elif record and record.build in reasons:
        yield f"llama.cpp: the build {record.build}, for {record.backend}. {reasons[record.build]}"
    else:
        yield "llama.cpp: the build that was installed already, which is fine if it passes below."
    for failure in record.failures if record else ():
        yield f"Not the build {failure.build}: {failure.reason}"
    yield from advice(machine)


def _back_ends(folder: Path) -> Iterator[tuple[LoadOptions, bool]]:
    """Yields each back end's options, and whether it is the default for its file type. The first is the reference."""
    gguf, safetensors = tiny_model.write_gguf(folder / "tiny.gguf"), tiny_model.write_safetensors(folder / "tiny")
    device, gpus = torch_device(LoadOptions()), find_gpus_in_child()
    has_llama_cpp = importlib.util.find_spec("llama_cpp") is not None
    yield tiny_model.options_for(safetensors, device="cpu", quantize="none"), device == "cpu" and not cpu.AVX2
    if cpu.AVX2 or cpu.ARM:
        yield tiny_model.options_for(safetensors, device="cpu"), device == "cpu" and cpu.AVX2
        yield tiny_model.options_for(gguf, device="cpu"), not (gpus or (cpu.ARM and has_llama_cpp))
    if device != "cpu":
        yield tiny_model.options_for(safetensors, device=device), True
    if has_llama_cpp:
        yield tiny_model.options_for(gguf, device="cpu", loader="gguf"), not (gpus or cpu.AVX2)
    for index in range(len(gpus)):
        yield tiny_model.options_for(gguf, device=f"cuda:{index}", gpu_layers=99), True


def _trials(folder: Path) -> Iterator[tuple[bool, str]]:
    """Tries each back end in its own process, because one that does not suit the machine may crash."""
    expected, log = None, folder / "errors.txt"
    for options, is_default in _back_ends(folder):
        kind = "GGUF" if str(options.model).endswith(".gguf") else "safetensors"
        try:
            with closing(Sandbox(_run)) as child:
                method, logits = child(options, log)
        except Exception as error:
            said = log.read_text(errors="replace").strip().rpartition("\n")[2] if log.exists() else ""
            problem = f"it crashed. {said}" if isinstance(error, SandboxFailed) else f"{type(error).__name__}: {error}"
            yield False, f"{kind} on {options.device}: {problem[:300]}"
            continue
        is_reference, expected = expected is None, logits if expected is None else expected
        share = tiny_model.difference(logits, expected)
        verdict = (
            "the reference"
            if is_reference
            else f"results {share:.1%} from the reference (limit: {tiny_model.TOLERANCE:.0%})"
        )
        yield share <= tiny_model.TOLERANCE, f"{method}{f' (the default for {kind})' * is_default}; {verdict}"


def _run(options: LoadOptions, log: Path) -> tuple[str, Logits]:
    """Runs the tiny model. The libraries' own messages go to `log`, because they may hold the user's name."""
    with log.open("w") as file:
        os.dup2(file.fileno(), 2)
    loader = open_model(options)
    logits = tiny_model.sample_logits(loader)
    return loader.info.method, logits
