"""Gets one build of llama.cpp as a wheel, tries it in a child process, and installs it only if it works."""

import importlib.metadata
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

from modules.hardware.llama_libraries import find_cuda_libraries
from modules.setup.builds import Build, llama_index
from modules.setup.compilers import find_nvcc
from modules.setup.environment import Environment
from modules.setup.requirements import ROOT

# On a card that is newer than the wheel, the driver first compiles llama.cpp's kernels, which takes minutes.
_TRIAL_SECONDS = 900
# These are installed only where torch has not brought the same libraries, so they never disturb what torch pins.
_CUDA_PACKAGES = {
    12: ("nvidia-cuda-runtime-cu12>=12.4,<13", "nvidia-cublas-cu12>=12.4,<13"),
    13: ("nvidia-cuda-runtime==13.0.*", "nvidia-cublas==13.1.*"),
}


class BuildFailed(Exception):
    """A build could not be used. The message says why, and is safe to share."""


def install_build(environment: Environment, build: Build, requirement: str) -> None:
    """Tries an unpacked copy before installing, so that a build that fails leaves the installed one as it was."""
    staging = environment.folder / "llama-staging"  # The system's temporary folder may be small, or forbid programs.
    shutil.rmtree(staging, ignore_errors=True)
    try:
        (_compile if build.is_from_source else _download)(environment, build, requirement, staging)
        wheel, unpacked = next(staging.glob("*.whl")), staging / "unpacked"
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(unpacked)
        if not environment.succeeds("pip", "install", "--quiet", *_dependencies(unpacked, build)):
            raise BuildFailed("the packages that it needs could not be installed")
        run_trial(environment, build.backend, unpacked)
        shutil.rmtree(unpacked, ignore_errors=True)
        if not environment.succeeds("pip", "install", "--quiet", "--no-index", "--no-deps", "--force-reinstall", wheel):
            raise BuildFailed("pip could not install it; another Tiller may be running")
    except (OSError, zipfile.BadZipFile) as error:
        raise BuildFailed(f"it could not be unpacked: {_without_folders(str(error))}") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _download(environment: Environment, build: Build, requirement: str, folder: Path) -> None:
    """Downloads one build's wheel. All builds share a name and version, so pip may look only at this one's page."""
    page = f"{llama_index()}/{build.name}/llama-cpp-python/"
    only_there = ("--no-index", "--find-links", page, "--only-binary", ":all:", "--no-deps")
    retries = ("--retries", "1", "--timeout", "20")
    answer = environment.run("pip", "download", *only_there, *retries, "--dest", folder, requirement, keep_errors=True)
    if answer.returncode == 0:
        return
    if "No matching distribution" not in answer.stderr:
        raise BuildFailed("its download failed")
    is_unreachable = re.search("Retrying|Could not fetch", answer.stderr)
    raise BuildFailed("the index could not be reached" if is_unreachable else "the index has no such wheel")


def _compile(environment: Environment, build: Build, requirement: str, folder: Path) -> None:
    include = f"CMAKE_PROJECT_ggml_INCLUDE={(ROOT / 'modules/setup/llama.cmake').as_posix()}"
    variables = {"SKBUILD_CMAKE_DEFINE": os.environ.get("SKBUILD_CMAKE_DEFINE", include)}
    flags = ["--no-deps"]
    if build.backend != "CPU":
        variables["CMAKE_ARGS"] = f"-DGGML_{build.backend.upper()}=on {os.environ.get('CMAKE_ARGS', '')}"
        flags.append("--no-cache-dir")  # pip may have kept a build for the CPU.
    if build.backend == "CUDA":
        variables["CUDACXX"] = find_nvcc()
    if not environment.succeeds("pip", "wheel", *flags, "--wheel-dir", folder, requirement, variables=variables):
        raise BuildFailed("it did not compile")


def _dependencies(unpacked: Path, build: Build) -> list[str]:
    metadata = importlib.metadata.Distribution.at(next(unpacked.glob("*.dist-info")))
    packages = [line for line in metadata.requires or () if "extra ==" not in line]
    return [*packages, *(_CUDA_PACKAGES[build.cuda] if build.cuda and not find_cuda_libraries(build.cuda) else ())]


def run_trial(environment: Environment, backend: str, unpacked: Path | None = None) -> None:
    """Runs a tiny model on an unpacked wheel, or else on the installed one."""
    path = os.pathsep.join(str(each) for each in (unpacked, ROOT, os.environ.get("PYTHONPATH")) if each)
    command = ("modules.loaders.diagnostics.llama_cpp_trial", "cpu" if backend == "CPU" else "gpu")
    try:
        answer = environment.run(*command, variables={"PYTHONPATH": path}, keep_errors=True, timeout=_TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        raise BuildFailed("its trial did not end") from None
    if answer.returncode == 1 and answer.stderr.strip():
        raise BuildFailed(_without_folders(answer.stderr.strip().splitlines()[-1])[:300].rstrip("."))
    if answer.returncode:
        raise BuildFailed(f"it crashed with {_status_name(answer.returncode)}")


def _status_name(status: int) -> str:
    with suppress(ValueError):
        return signal.Signals(-status).name
    return f"status {status:#x}"  # Windows' codes are known by their hexadecimal form.


def _without_folders(text: str) -> str:
    """Removes folder paths from the text, because they often contain the user's name."""
    folders = {sys.prefix, str(ROOT), tempfile.gettempdir(), os.path.expanduser("~")} - {"/"}
    for folder in sorted(folders, key=len, reverse=True):
        any_separators = r"[\\/]+".join(map(re.escape, re.split(r"[\\/]", folder)))
        text = re.sub(any_separators, "...", text, flags=re.IGNORECASE)
    return text
