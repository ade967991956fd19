"""The commands that each kind of machine gets. A stand-in for the environment notes them, and runs none."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from modules.setup import requirements
from modules.setup.builds import INDEX_VARIABLE, advice, llama_builds, torch_build
from modules.setup.commands import install_command, install_extras, prepare_start
from modules.setup.environment import Environment, SetupError
from modules.setup.graphics import Graphics
from modules.setup.machine import Machine
from modules.setup.record import Failure, read_record
from tests.support.servers import ROOT

VERSION = re.search(r">=([\d.]+)", requirements.extras()["gguf"][0])[1]
LINUX, WINDOWS = (Machine(system, "x86_64", has_vulkan_loader=True) for system in ("Linux", "Windows"))
MAC = Machine("macOS", "arm64", (Graphics("Apple", "GPU", is_built_in=True),))
RADEON, BUILT_IN = Graphics("AMD", "Radeon", 16 << 30), Graphics("Intel", "UHD", is_built_in=True)


def nvidia(base, capability=8.9, driver=580, **changes):
    card = Graphics("NVIDIA", "GeForce", 8 << 30, str(driver), capability=capability)
    return base._replace(graphics=(BUILT_IN, card), **changes)


class StandIn(Environment):
    def __init__(self, folder):
        super().__init__(folder)
        self.commands, self.versions, self.build = [], {"pip": "25"}, None
        self.is_online = True
        self.trials = {}  # the status and the standard error of each build whose trial fails

    def has_pip_setting(self, name):
        return False

    def version_of(self, package):
        return self.versions.get(package, "")

    def run(self, *arguments, variables=None, **_):
        variables = variables or {}
        line = " ".join(map(str, arguments))
        self.commands.append(f"{line} {variables.get('CMAKE_ARGS', '')}".strip())
        return subprocess.CompletedProcess(arguments, *self._answer(line, arguments, variables))

    def _answer(self, line, arguments, variables):
        if "llama_cpp_trial" in line:
            staged = Path(variables["PYTHONPATH"].partition("unpacked")[0], "unpacked/build")
            status, errors = self.trials.get(staged.read_text() if staged.exists() else self.build, (0, ""))
            return status, None, errors
        if not self.is_online:
            return 1, None, "WARNING: Retrying\nERROR: No matching distribution found"
        if arguments[1] in ("download", "wheel"):
            name = re.search(r"/(\w+)/llama-cpp-python/", line)[1] if "download" in arguments else "source"
            arguments[-2].mkdir()
            with zipfile.ZipFile(arguments[-2] / f"{name}.whl", "w") as wheel:
                wheel.writestr("llama.dist-info/METADATA", 'Requires-Dist: diskcache\nRequires-Dist: x; extra == "a"')
                wheel.writestr("build", name)
        elif line.endswith(".whl"):
            self.build, self.versions["llama-cpp-python"] = arguments[-1].stem, VERSION
        elif found := re.search(r"torch==(\S+)", line):
            self.versions["torch"] = found[1]
        elif "requirements.txt" in line:
            self.versions.setdefault("torch", requirements.torch_pin().removeprefix("torch=="))
        elif found := re.search(r"triton-windows>=([\d.]+)", line):
            self.versions["triton-windows"] = found[1]
        return 0, None, ""

    def start(self, machine, **options):
        self.commands.clear()
        prepare_start(self, machine, **options)
        return "\n".join(self.commands)


@pytest.fixture
def environment(tmp_path, monkeypatch):
    monkeypatch.delenv(INDEX_VARIABLE, raising=False)
    monkeypatch.delenv("CMAKE_ARGS", raising=False)
    # CUDA's libraries are looked for among the packages, and the real ones must not count.
    monkeypatch.setattr(sys, "path", [str(tmp_path), *(path for path in sys.path if "-packages" not in path)])
    return StandIn(tmp_path)


COMPILING = {"has_cpp_compiler": True, "cuda_toolkit": (13, 0)}


@pytest.mark.parametrize(
    ("machine", "builds", "torch", "told"),
    [
        (nvidia(WINDOWS), "cu130 cu124 vulkan cpu", "cu130", ""),
        (nvidia(WINDOWS, **COMPILING), "cu130 cu124 vulkan source-cuda cpu source-cpu", "cu130", ""),
        (nvidia(WINDOWS, **COMPILING, has_long_paths=False), "cu130 cu124 vulkan cpu", "cu130", ""),
        (nvidia(LINUX, 8.6, 550), "cu124 vulkan cpu", "cu126", ""),
        (nvidia(LINUX, 6.1, **COMPILING), "cu124 vulkan cpu source-cpu", "cu126", ""),  # CUDA 13 dropped this card.
        (nvidia(LINUX, 5.2), "vulkan cpu", "cu126", ""),
        (nvidia(LINUX, 12.0, 570), "cu124 vulkan cpu", "", "driver from 570 to 580"),
        (nvidia(LINUX, 7.5, 515), "vulkan cpu", "", "driver from 515 to 528"),
        (nvidia(LINUX, 3.5, 470), "vulkan cpu", "", "torch cannot use it"),
        (nvidia(LINUX, processor="arm64", **COMPILING), "source-cuda cpu source-cpu", "cu130", ""),
        (LINUX._replace(graphics=(Graphics("NVIDIA", "GPU"),)), "cpu", "", "install NVIDIA's driver"),
        (LINUX._replace(nvidia_driver_error="version mismatch"), "cpu", "", "version mismatch"),
        (MAC, "metal cpu", "", ""),
        (MAC._replace(has_cpp_compiler=True), "metal source-metal cpu source-cpu", "", ""),
        (WINDOWS._replace(graphics=(BUILT_IN, RADEON)), "vulkan cpu", "", ""),
        (WINDOWS._replace(graphics=(Graphics("Intel", "Arc"),)), "vulkan cpu", "", ""),
        (
            LINUX._replace(graphics=(RADEON,), has_cpp_compiler=True, has_shader_compiler=True),
            "vulkan source-vulkan cpu source-cpu",
            "",
            "",
        ),
        (LINUX._replace(graphics=(RADEON,), has_vulkan_loader=False), "cpu", "", "mesa-vulkan-drivers"),
        (WINDOWS._replace(graphics=(BUILT_IN,)), "cpu", "", ""),
    ],
)
def test_each_machine_gets_its_builds(environment, machine, builds, torch, told):
    assert [build.name for build in llama_builds(machine)] == builds.split()
    assert torch_build(machine) == torch
    assert [told in line for line in advice(machine)] == [True] * bool(told)
    commands = environment.start(machine)
    best = builds.split()[0]
    assert ("-DGGML_CUDA=on" if best == "source-cuda" else f"/whl/{best}/llama-cpp-python/ --only-binary") in commands
    assert f"llama_cpp_trial {'cpu' if best == 'cpu' else 'gpu'}" in commands
    assert ("pip wheel" in commands) == (best == "source-cuda")
    assert re.findall(r"--torch-backend (cu\d+)", commands) == [torch] * bool(torch)
    assert ("triton-windows" in commands) == (machine.system == "Windows" and bool(torch))
    assert read_record(environment.folder).build == best
    assert environment.start(machine) == ""


@pytest.mark.skipif(sys.platform != "linux", reason="the libraries have Linux's names")
def test_cudas_libraries_are_installed_only_if_torch_brought_none(environment):
    assert "diskcache nvidia-cuda-runtime-cu12>=12.4,<13 nvidia-cublas-cu12" in environment.start(
        nvidia(LINUX, 8.6, 550)
    )
    (folder := environment.folder / "nvidia/cu13/lib").mkdir(parents=True)
    for name in ("cudart", "cublas", "cublasLt"):
        (folder / f"lib{name}.so.13").touch()
    commands = environment.start(nvidia(LINUX))
    assert environment.build == "cu130" and "nvidia-" not in commands


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="it compiles stand-in libraries")
def test_a_cuda_build_finds_the_libraries_of_nvidias_packages(tmp_path):
    def library(path, code, *needed):
        path.parent.mkdir(parents=True, exist_ok=True)
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-xc", "-", "-xnone", *needed]
        subprocess.run(command, input=code, text=True, check=True)
        return path

    def load():
        code = "from modules.loaders.extras import import_extra; print(import_extra('gguf').library.ggml())"
        variables = {"PYTHONPATH": str(tmp_path)}
        return subprocess.run([sys.executable, "-S", "-c", code], cwd=ROOT, env=variables, capture_output=True)

    runtime = library(tmp_path / "nvidia/cuda_runtime/lib/libcudart.so.12", "int rt() { return 1; }")
    light = library(tmp_path / "nvidia/cublas/lib/libcublasLt.so.12", "int lt() { return 20; }")
    blas = library(light.with_name("libcublas.so.12"), "int lt(); int blas() { return lt() + 300; }", light)
    code = "int rt(), blas(); int ggml() { return rt() + blas(); }"
    ggml = library(tmp_path / "llama_cpp/lib/libggml-cuda.so", code, runtime, blas)
    (tmp_path / "llama_cpp/__init__.py").write_text(f"import ctypes; library = ctypes.CDLL({str(ggml)!r})")
    assert load().stdout == b"321\n"
    runtime.unlink()
    assert b"llama.cpp does not load. Run `python start.py install gguf`" in load().stderr


def test_it_steps_down_says_so_in_one_line_and_remembers(environment, capsys):
    machine = nvidia(WINDOWS, **COMPILING)
    environment.trials = {
        "cu130": (1, f"Traceback\nFailed to load {Path.home() / 'llama.dll'}\n"),
        "cu124": (0xC0000005, ""),
        "vulkan": (1, "llama.cpp finds no GPU"),
        "source": (-4, "a warning"),
    }
    assert environment.start(machine).count("--force-reinstall") == 1
    record = read_record(environment.folder)
    assert (environment.build, record.build, record.backend) == ("cpu", "cpu", "CPU")
    assert record.failures == (
        Failure("cu130", f"Failed to load {Path('...', 'llama.dll')}"),
        Failure("cu124", "it crashed with status 0xc0000005"),
        Failure("vulkan", "llama.cpp finds no GPU"),
        Failure("source-cuda", "it crashed with SIGILL"),
    )
    line = capsys.readouterr().err.splitlines()[-1]
    assert re.fullmatch(r"llama.cpp uses the cpu build, so the GPU will stay idle.*no GPU.*install gguf` .*", line)
    assert environment.start(machine) == "" and capsys.readouterr().err == f"{line}\n"
    del environment.trials["vulkan"]
    install_extras(environment, machine, ["gguf"])
    assert environment.build == "vulkan"
    environment.trials.clear()
    assert environment.start(machine) == ""
    environment.start(nvidia(WINDOWS, driver=590, **COMPILING))
    assert environment.build == "cu130" and read_record(environment.folder).failures == ()


def test_only_a_change_that_matters_replaces_the_best_build(environment):
    environment.start(nvidia(LINUX))
    assert environment.start(nvidia(LINUX, driver=590)) == ""
    assert environment.start(nvidia(LINUX), cpu_only=True) == ""
    assert environment.start(LINUX._replace(nvidia_driver_error="version mismatch")) == ""
    environment.start(LINUX._replace(graphics=(RADEON,)))
    assert environment.build == "vulkan"


def test_the_card_is_set_up_after_a_first_start_on_the_cpu(environment):
    assert "cu130" not in environment.start(nvidia(WINDOWS), cpu_only=True) and environment.build == "cpu"
    assert "+cu130" in environment.start(nvidia(WINDOWS)) and environment.build == "cu130"


def test_a_new_card_without_a_network_keeps_what_works_and_is_tried_once(environment, capsys):
    environment.start(WINDOWS)
    environment.is_online = False
    assert "triton-windows" in environment.start(nvidia(WINDOWS))
    record = read_record(environment.folder)
    assert record.build == "cpu" and record.failures[0] == Failure("cu130", "the index could not be reached")
    capsys.readouterr()
    assert environment.start(nvidia(WINDOWS)) == "" and capsys.readouterr().err.count("tries again") == 3
    environment.is_online = True
    install_extras(environment, nvidia(WINDOWS), ["gguf"])
    assert environment.build == "cu130" and environment.versions["torch"].endswith("+cu130")


def test_a_start_never_compiles_for_the_cpu_but_the_command_does(environment, monkeypatch):
    monkeypatch.setenv(INDEX_VARIABLE, "none")
    with pytest.raises(SetupError, match=r"needs a C\+\+ compiler"):
        install_extras(environment, LINUX, ["gguf"])
    machine = LINUX._replace(has_cpp_compiler=True)
    assert "llama" not in environment.start(machine)
    install_extras(environment, machine, ["gguf"])
    assert read_record(environment.folder).build == "source-cpu"
    assert not any("download" in command or "--no-cache-dir" in command for command in environment.commands)


@pytest.mark.parametrize(
    ("version", "trial", "kept"), [(VERSION, 0, "own"), (VERSION, 1, "metal"), ("0.3.9", 0, "metal")]
)
def test_the_users_own_build_stays_if_it_works(environment, version, trial, kept):
    environment.build, environment.versions["llama-cpp-python"] = "own", version
    environment.trials["own"] = (trial, "llama.cpp finds no GPU")
    environment.start(MAC)
    assert environment.build == kept and environment.start(MAC) == ""


def test_without_a_network_the_command_leaves_the_users_own_build_on_the_gpu(environment, capsys):
    environment.start(MAC)
    (environment.folder / "tiller-setup.json").unlink()
    environment.is_online = False
    install_extras(environment, MAC, ["gguf"])
    assert read_record(environment.folder)[:2] == ("existing", "GPU") and "idle" not in capsys.readouterr().err


@pytest.mark.parametrize("content", ["", "[]", '{"version": 2}', '{"version": 1}'])
def test_a_damaged_record_is_made_anew(environment, content):
    (environment.folder / "tiller-setup.json").write_text(content)
    assert read_record(environment.folder) is None
    environment.start(MAC)
    assert read_record(environment.folder).build == "metal"


def test_what_cannot_work_is_said_before_any_install(environment, capsys):
    with pytest.raises(SetupError, match=r"MSVCP140.dll.*vc_redist.x64.exe"):
        environment.start(WINDOWS._replace(has_cpp_runtime=False))
    with pytest.raises(SetupError, match=r"ExLlamaV2 compiles.*lacks nvcc\."):
        install_extras(environment, nvidia(LINUX, has_cpp_compiler=True), ["exl2"])
    with pytest.raises(SystemExit):
        install_command(["ray", "ggfu"], environment, "tiller install")
    assert "did you mean gguf" in capsys.readouterr().err and environment.commands == []
    install_extras(environment, nvidia(LINUX, **COMPILING), ["exl2"])
    assert "exllamav2" in environment.commands[-1]
