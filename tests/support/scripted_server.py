"""The real command, with the scripted model as its only loader."""

import sys

if __name__ == "__main__":
    from modules.cli.main import run
    from tests.support.scripted import open_scripted

    sys.exit(run(sys.argv[1:], open_scripted))
