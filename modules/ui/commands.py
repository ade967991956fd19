"""Turns a function into a route of the page. Routes under /ui are private."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError, validate_call
from pydantic_core import from_json, to_json

from modules.errors import BadRequest

_LONGEST_NAME = 60  # characters, which with a suffix fit any file system


def _caller(function: Callable[..., Any]) -> Callable[[dict[str, Any]], Any]:
    """A plain function runs in a thread, so that the event loop never waits for it."""
    checked = validate_call(function)

    async def call(arguments: dict[str, Any]) -> Any:
        try:
            if inspect.iscoroutinefunction(function):
                return await checked(**arguments)
            return await asyncio.to_thread(checked, **arguments)
        except ValidationError as error:
            problem = error.errors()[0]
            raise BadRequest(".".join(map(str, problem["loc"])), problem["msg"]) from None

    return call


def add_command(routes: APIRouter, path: str, function: Callable[..., Any]) -> None:
    """Its arguments are the body's fields. If it takes `data`, that is the body, and the others are in the query."""
    call, takes_file = _caller(function), "data" in inspect.signature(function).parameters

    @routes.post(path)
    async def command(request: Request) -> Response:
        body = await request.body()
        try:
            arguments = {**request.query_params, "data": body} if takes_file else {**from_json(body or b"{}")}
        except (ValueError, TypeError):
            raise BadRequest("body", "should be a JSON object") from None
        return Response(to_json(await call(arguments)), media_type="application/json")


def add_download(routes: APIRouter, path: str, function: Callable[..., tuple[str, str | bytes]]) -> None:
    call = _caller(function)

    @routes.get(path)
    async def download(request: Request) -> Response:
        name, content = await call(dict(request.query_params))
        stem, _, suffix = name.rpartition(".")
        disposition = f"attachment; filename*=UTF-8''{quote(f'{stem[:_LONGEST_NAME]}.{suffix}', safe='')}"
        return Response(content, media_type="application/octet-stream", headers={"Content-Disposition": disposition})
