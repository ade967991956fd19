"""Builds Tiller's services around the scripted model, with no server."""

from pathlib import Path

from benchmarks.support.scripted import open_scripted
from modules.cli.flags import server_parser
from modules.cli.wiring import build_services
from modules.services import Services


def services_for(folder: Path, *flags: str) -> Services:
    return build_services(server_parser().parse_args(["--data-dir", str(folder), *flags]), open_scripted)
