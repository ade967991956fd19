"""Runs the server's event loop. On Windows, the loop is patched to survive clients that hang up abruptly."""

import asyncio
import socket
import sys
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

Connection = TypeVar("Connection")

_ERROR_NETNAME_DELETED = 64


def _is_hang_up(error: object) -> bool:
    return isinstance(error, ConnectionError) or getattr(error, "winerror", None) == _ERROR_NETNAME_DELETED


async def next_connection(accept: Callable[[], Awaitable[Connection]]) -> Connection:
    """Accepts a connection, skipping clients that hung up before they were accepted."""
    while True:
        try:
            return await accept()
        except OSError as error:
            if not _is_hang_up(error):
                raise


if sys.platform == "win32":

    class _Proactor(asyncio.IocpProactor):
        def accept(self, listener: socket.socket) -> "asyncio.Future[Any]":
            """Retries after a hang-up, because asyncio closes the port for good after any error here."""
            return asyncio.ensure_future(next_connection(partial(super().accept, listener)))

    def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Ignores hang-ups, for which asyncio would log a traceback whenever a browser resets a connection."""
        if not _is_hang_up(context.get("exception")):
            loop.default_exception_handler(context)

    def run(main: Coroutine[Any, Any, None]) -> None:
        """Runs the patched proactor loop. The selector loop will not do, because on Windows it fails at 512 sockets."""
        with asyncio.Runner(loop_factory=lambda: asyncio.ProactorEventLoop(_Proactor())) as runner:
            runner.get_loop().set_exception_handler(_report)
            runner.run(main)

else:
    run = asyncio.run
