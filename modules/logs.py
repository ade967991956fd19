"""Sets up logging in the same format for the server and the worker."""

import logging

from rich.console import Console
from rich.logging import RichHandler


def configure_logging() -> None:
    console = Console(stderr=True)
    handler: logging.Handler = RichHandler(console=console, show_path=False, log_time_format="%X")
    if not console.is_terminal:  # Rich wraps long lines, which is unwanted in a log file.
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%X"))
    for name in ("modules", "api"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)
