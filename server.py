"""Tiller's command: `python server.py [flags]`, or `tiller [flags]` once installed. See --help."""

import os
import sys

__all__ = ["main"]


def main() -> None:
    # When Tiller is installed, this file and its packages are inside `tiller/`, not at the top of site-packages.
    sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
    from modules.cli.main import run
    from modules.processes import write_utf8

    write_utf8()
    sys.exit(run(sys.argv[1:]))


if __name__ == "__main__":
    main()
