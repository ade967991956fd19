"""The compilers that a build from source needs."""

import os
import re
import shutil
import subprocess
import sys


def _output(*command: str) -> str:
    try:
        answer = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return answer.stdout.strip() if answer.returncode == 0 else ""


def has_cpp_compiler() -> bool:
    if sys.platform == "darwin":  # Without Xcode's tools, clang++ is a stub that opens a dialog.
        return bool(_output("xcode-select", "-p"))
    if os.environ.get("CXX") or any(map(shutil.which, ("c++", "g++", "clang++"))):
        return True
    # Visual Studio's compiler is not on the path, and CMake finds it through this program.
    vswhere = os.path.join(os.environ.get("PROGRAMFILES(X86)", ""), "Microsoft Visual Studio/Installer/vswhere.exe")
    tools = "Microsoft.VisualStudio.Component.VC.Tools.x86.x64"
    return os.name == "nt" and bool(_output(vswhere, "-products", "*", "-requires", tools, "-property", "instanceId"))


def has_shader_compiler() -> bool:
    """llama.cpp's Vulkan back end is built with glslc, from the Vulkan SDK."""
    return shutil.which("glslc") is not None


def find_nvcc() -> str:
    """The CUDA toolkit's installer does not put it on the path."""
    homes = [*filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH"))), "/usr/local/cuda", "/opt/cuda"]
    folders = [os.environ.get("PATH", ""), *(os.path.join(home, "bin") for home in homes)]
    return shutil.which("nvcc", path=os.pathsep.join(folders)) or ""


def cuda_toolkit_version() -> tuple[int, ...]:
    nvcc = find_nvcc()
    found = re.search(r"release (\d+)\.(\d+)", _output(nvcc, "--version")) if nvcc else None
    return (int(found[1]), int(found[2])) if found else ()
