"""Sets Tiller up in .venv, then runs it: `python start.py [flags]`, or `python start.py test`."""

import hashlib
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

__all__: "list[str]" = []

ROOT = Path(__file__).resolve().parent
REQUIREMENTS = ROOT / "requirements.txt"
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def _make_environment() -> None:
    if PYTHON.exists() and next(ENVIRONMENT.glob("*/pip*"), None):
        return
    print("Making .venv", flush=True)
    try:
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"Error: .venv could not be made ({error}). On Debian and Ubuntu, install python3-venv.")


def _packages(extra: str) -> "list[str]":
    import tomllib

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return project["optional-dependencies"][extra] if extra else []


def _stamp(name: str, *inputs: object) -> Path:
    """A file that says that something was done with these inputs, and since then with no others."""
    stamp = ENVIRONMENT / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}"
    for other in set(ENVIRONMENT.glob(f"{name}-*")) - {stamp}:
        other.unlink()
    return stamp


def _succeeds(*arguments: "str | Path", **environment: str) -> bool:
    for_llama_cpp = {"SKBUILD_CMAKE_DEFINE": f"CMAKE_PROJECT_ggml_INCLUDE={ROOT / 'modules/loaders/gguf/build.cmake'}"}
    return subprocess.call([PYTHON, "-m", *arguments], env=for_llama_cpp | os.environ | environment) == 0


def _pip_setting(name: str) -> bool:
    """Whether pip has been told so. uv would not know."""
    listed = subprocess.run([PYTHON, "-m", "pip", "config", "list"], capture_output=True, text=True).stdout
    return f".{name}=" in listed


def _torch_pin() -> str:
    return next(line for line in REQUIREMENTS.read_text(encoding="utf-8").splitlines() if line.startswith("torch=="))


def _install(extra: str = "") -> bool:
    """Installs the app's packages, or one of pyproject.toml's extras. False if that was done before."""
    stamp = _stamp(f"installed-{extra or 'app'}", REQUIREMENTS.read_bytes(), _packages(extra))
    if stamp.exists():
        return False
    print(f"Installing {f'the {extra} packages' if extra else 'packages'}; this can take some minutes", flush=True)
    wanted = ("install", "-r", str(REQUIREMENTS), *_packages(extra))
    bytecode = "--compile" if sys.dont_write_bytecode else "--no-compile"  # else Python keeps just what is imported
    # uv is several times as fast. pip keeps its builds of llama.cpp, and may know a torch that is nearer.
    first = ("pip", "install", "--quiet", bytecode, "uv", *[_torch_pin()] * _pip_setting("find-links"))
    may_use_uv = extra != "gguf" and not _pip_setting("index-url") and _succeeds(*first)
    with_uv = ("uv", "pip", *wanted, bytecode, "--python", str(PYTHON))
    if not (may_use_uv and _succeeds(*with_uv)) and not _succeeds("pip", *wanted):
        advice = " The gguf packages need a C++ compiler." if extra == "gguf" else ""
        sys.exit(f"Error: the installation failed; pip's message is above.{advice}")
    stamp.touch()
    return True


def _install_torch(build: str) -> None:
    """pip's own choice is for the CPU on Windows, and for the newest drivers on Linux."""
    pin = _torch_pin()
    if (stamp := _stamp("torch", pin, build)).exists():
        return
    print(f"Installing torch for this machine ({build}); this can take several minutes", flush=True)
    with_uv = ("uv", "pip", "install", "--python", PYTHON, "--torch-backend", build, f"{pin}+{build}")
    if _succeeds("pip", "install", "uv") and _succeeds(*with_uv):
        stamp.touch()
    elif build != "cpu":
        print("The card may stay idle: its torch could not be installed (see above). The next start tries again.")


def _chooses_first_torch() -> bool:
    return not (next(ENVIRONMENT.glob("installed-app-*"), None) or any(map(_pip_setting, ("index-url", "find-links"))))


def _build_llama_cpp(backend: str, cuda_compiler: str, tries_again: bool) -> None:
    inputs = _packages("gguf"), backend, cuda_compiler
    built, failed = _stamp("llama-built", *inputs), _stamp("llama-failed", *inputs)
    if not built.exists() and (tries_again or not failed.exists()):
        print(f"Building llama.cpp for {backend}, so that GGUF files use the GPU; this takes a while, once", flush=True)
        anew = ("--force-reinstall", "--no-deps", "--no-cache-dir")  # pip may have kept a build for the CPU
        flags = f"-DGGML_{backend}=on {os.environ.get('CMAKE_ARGS', '')}"
        is_built = _succeeds("pip", "install", *anew, *_packages("gguf"), CMAKE_ARGS=flags, CUDACXX=cuda_compiler)
        (built if is_built else failed).touch()
    if built.exists():
        _install("gguf")
    else:
        print(
            "The GPU will stay idle for GGUF files: llama.cpp did not build. `python start.py install gguf` shows why."
        )


def _set_up(arguments: "list[str]") -> None:
    from modules.loaders.gpu_setup import GpuSetup, plan_setup

    gpu = GpuSetup() if "--device cpu" in " ".join(arguments).lower().replace("=", " ") else plan_setup()
    if gpu.torch_build:
        _install_torch(gpu.torch_build)
    elif sys.platform == "linux" and gpu == GpuSetup() and _chooses_first_torch():
        _install_torch("cpu")  # the usual one brings 3 GB of CUDA
    _install()
    if gpu.llama_backend:
        _build_llama_cpp(gpu.llama_backend, gpu.cuda_compiler, arguments[:1] == ["install"] and "gguf" in arguments)
    if gpu.advice:
        print(gpu.advice, flush=True)


def _run(*arguments: "str | Path", folder: "Path | None" = None) -> int:
    process = subprocess.Popen([PYTHON, *arguments], cwd=folder)
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    while True:
        try:
            return process.wait()
        except KeyboardInterrupt:  # the app got it too, and is tidying up
            pass


def _main(arguments: "list[str]") -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Error: Tiller needs Python 3.11 or newer.")
    from modules.loaders.extras import EXIT_CODES

    _make_environment()
    _set_up(arguments)
    if arguments[:1] == ["install"]:
        for extra in arguments[1:]:
            _install(extra)
        return 0
    if arguments[:1] == ["test"]:
        _install("test")
        return _run("-m", "pytest", *arguments[1:], folder=ROOT)
    while True:
        status = _run(ROOT / "server.py", *arguments)
        missing = [extra for extra, code in EXIT_CODES.items() if code == status]
        if not (missing and _install(missing[0])):
            return status


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
