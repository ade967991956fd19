"""Runs the server's event loop. On Windows it is one that outlives clients who hang up abruptly."""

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
    """Passes over clients that hung up before they were accepted."""
    while True:
        try:
            return await accept()
        except OSError as error:
            if not _is_hang_up(error):
                raise


if sys.platform == "win32":

    class _Proactor(asyncio.IocpProactor):
        def accept(self, listener: socket.socket) -> "asyncio.Future[Any]":
            """After any error here, asyncio would close the port for good."""
            return asyncio.ensure_future(next_connection(partial(super().accept, listener)))

    def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """asyncio would log a traceback whenever a browser resets a connection."""
        if not _is_hang_up(context.get("exception")):
            loop.default_exception_handler(context)

    def run(main: Coroutine[Any, Any, None]) -> None:
        """The selector loop is no alternative, since on Windows it fails at 512 connections."""
        with asyncio.Runner(loop_factory=lambda: asyncio.ProactorEventLoop(_Proactor())) as runner:
            runner.get_loop().set_exception_handler(_report)
            runner.run(main)

else:
    run = asyncio.run
