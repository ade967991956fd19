"""What is installed before each start, and by the command `install`."""

import argparse
import importlib.util

from modules.errors import suggestion
from modules.loaders.extras import EXL2_NEEDS
from modules.setup import requirements
from modules.setup.builds import advice
from modules.setup.environment import Environment, SetupError, say
from modules.setup.llama import LlamaInstaller
from modules.setup.machine import Machine, find_machine
from modules.setup.packages import install_packages, install_torch, install_triton


def prepare_start(environment: Environment, machine: Machine, cpu_only: bool = False) -> None:
    """Installs what a start needs. It uses the network only if the requirements or the machine have changed."""
    machine = machine.without_graphics() if cpu_only else machine
    _install_base(environment, machine, tries_again=False)
    # A failing driver usually just needs a reboot after an update, so the installed GPU build is kept.
    LlamaInstaller(environment, machine).before_start(keeps_any=cpu_only or bool(machine.nvidia_driver_error))


def install_command(arguments: list[str], environment: Environment, program: str) -> int:
    known = list(requirements.extras())
    description = "Installs the builds of torch and llama.cpp that suit this machine, or the packages of some extras."
    parser = argparse.ArgumentParser(program, description=description, allow_abbrev=False)
    parser.add_argument("extras", nargs="*", metavar="EXTRA", help=f"any of {', '.join(known)}; by default, gguf")
    extras = parser.parse_args(arguments).extras or ["gguf"]
    for extra in extras:
        if extra not in known:
            parser.error(f"there is no extra {extra}{suggestion(extra, known)}; choose from {', '.join(known)}")
    install_extras(environment, find_machine(), extras)
    return 0


def install_extras(environment: Environment, machine: Machine, extras: list[str]) -> None:
    """Installs the base packages and the extras, retrying whatever failed before."""
    if "exl2" in extras:
        _check_exl2(machine)
    try:
        environment.folder.mkdir(parents=True, exist_ok=True)
        # Environments that uv and pipx make have no pip.
        if not environment.version_of("pip") and not environment.succeeds("ensurepip"):
            raise SetupError("this Python has no pip. Install pip into it, and try again.")
        _install_base(environment, machine, tries_again=True)
        for extra in extras:
            if extra == "gguf":
                LlamaInstaller(environment, machine).install()
            else:
                install_packages(environment, extra)
    except OSError as error:
        raise SetupError(f"{environment.folder} could not be changed: {error.strerror}.") from None


def _install_base(environment: Environment, machine: Machine, tries_again: bool) -> None:
    if not machine.has_cpp_runtime:
        raise SetupError(
            "Windows lacks MSVCP140.dll, which torch and llama.cpp need. Install Microsoft's Visual C++ "
            "Redistributable from https://aka.ms/vs/17/release/vc_redist.x64.exe and start again."
        )
    install_torch(environment, machine, tries_again)
    install_packages(environment)
    install_triton(environment, machine, tries_again)
    for line in advice(machine):
        say(line)


def _check_exl2(machine: Machine) -> None:
    is_precompiled = importlib.util.find_spec("exllamav2_ext") is not None  # ExLlamaV2's makers publish such wheels.
    needs = {"nvcc": machine.cuda_toolkit, "a C++ compiler": machine.has_cpp_compiler}
    if not is_precompiled and (missing := [name for name, is_there in needs.items() if not is_there]):
        raise SetupError(f"{EXL2_NEEDS} This machine lacks {' and '.join(missing)}. A GGUF file needs neither.")
