"""`tiller install`: the same choice of builds that start.py makes, for a Tiller that pip installed."""

from modules.setup.commands import install_command
from modules.setup.environment import Environment


def install(arguments: list[str]) -> int:
    return install_command(arguments, Environment(), "tiller install")
