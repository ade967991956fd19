"""The steps that start.py runs with the Python in .venv: `python -m modules.setup STEP [arguments]`."""

import os
import sys

from modules.errors import TillerError
from modules.loaders.extras import EXIT_CODES
from modules.processes import write_utf8
from modules.setup.bundle import prepare_page
from modules.setup.commands import install_command, install_extras, prepare_start
from modules.setup.environment import Environment, SetupError, say
from modules.setup.machine import find_machine
from modules.setup.packages import install_packages


def _asks_for_cpu(server_flags: tuple[str, ...]) -> bool:
    hides_cards = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return hides_cards or "--device cpu" in " ".join(server_flags).lower().replace("=", " ")


def main(step: str, *arguments: str) -> int:
    environment = Environment()
    if step == "install":
        status = install_command(list(arguments), environment, "python start.py install")
        try:
            prepare_page()
        except SetupError as error:  # The API works without the page, so the installation has not failed.
            say(f"Warning: {error}")
        return status
    if step == "after-exit":
        # The first argument is the server's status. Status 0 from here tells start.py to start the server again.
        missing = [extra for extra, status in EXIT_CODES.items() if str(status) == arguments[0]]
        if not missing:
            return 1
        machine = find_machine()
        install_extras(environment, machine.without_graphics() if _asks_for_cpu(arguments) else machine, missing)
        return 0
    prepare_start(environment, find_machine(), _asks_for_cpu(arguments))
    if step == "before-tests":
        install_packages(environment, "test")
        prepare_page()
    return 0


if __name__ == "__main__":
    write_utf8()
    try:
        sys.exit(main(*sys.argv[1:]))
    except TillerError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
