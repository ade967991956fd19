"""Picks the command, and turns an error into one message and an exit status."""

import os
import sys
from collections.abc import Callable

from modules.errors import TillerError
from modules.loaders.contract import Loader
from modules.loaders.extras import EXIT_CODES, MissingExtra
from modules.loaders.opening import open_model
from modules.loaders.options import LoadOptions
from modules.logs import configure_logging


def run(arguments: list[str], opener: Callable[[LoadOptions], Loader] = open_model) -> int:
    os.environ.update(GRADIO_ANALYTICS_ENABLED="False", HF_HUB_DISABLE_TELEMETRY="1")
    configure_logging()
    try:
        if arguments[:1] == ["generate"]:
            from modules.cli.generate import generate

            return generate(arguments[1:], opener)
        if arguments[:1] == ["graph"]:
            from modules.cli.graph import graph

            return graph(arguments[1:], opener)
        from modules.cli.serve import serve

        return serve(arguments, opener)
    except TillerError as error:
        print(f"Error: {error}", file=sys.stderr)
        return EXIT_CODES[error.extra] if isinstance(error, MissingExtra) else 1
    except KeyboardInterrupt:
        return 130
