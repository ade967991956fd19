"""The log's look, the same in the server and in the worker."""

import logging

from rich.console import Console
from rich.logging import RichHandler


def configure_logging() -> None:
    console = Console(stderr=True)
    handler: logging.Handler = RichHandler(console=console, show_path=False, log_time_format="%X")
    if not console.is_terminal:  # rich wraps lines, which a log file should not have
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%X"))
    for name in ("modules", "api"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)
