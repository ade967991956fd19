"""Turns a function into a route of the page. Routes under /ui are private."""

import asyncio
import inspect
import io
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import ValidationError, validate_call
from pydantic_core import from_json, to_json

from modules.errors import BadRequest
from modules.formats.files import safe_name
from modules.text.json_encoding import decode_json_body


def _validated_call(function: Callable[..., Any], finish: Callable[[Any], Any]) -> Callable[[dict[str, Any]], Any]:
    """Validates the arguments. A synchronous function and `finish` run in a thread to keep the event loop free."""
    checked = validate_call(config={"arbitrary_types_allowed": True})(function)

    async def call(arguments: dict[str, Any]) -> Any:
        try:
            if inspect.iscoroutinefunction(function):
                return finish(await checked(**arguments))
            return await asyncio.to_thread(lambda: finish(checked(**arguments)))
        except ValidationError as error:
            problem = error.errors()[0]
            raise BadRequest(".".join(map(str, problem["loc"])), problem["msg"]) from None

    return call


def _json_fields(pieces: list[bytes]) -> dict[str, Any]:
    try:
        return {**from_json(decode_json_body(b"".join(pieces)) or "{}")}
    except (ValueError, TypeError):
        raise BadRequest("body", "should be a JSON object") from None


def add_command(routes: APIRouter, path: str, function: Callable[..., Any]) -> None:
    """Adds a POST route that calls `function` with the fields of the JSON body as arguments.

    A parameter named `data` or `stream` gets the raw body, whole or in chunks. The others then come from the query.
    """
    call, parameters = _validated_call(function, to_json), inspect.signature(function).parameters

    @routes.post(path)
    async def command(request: Request) -> Response:
        if "stream" in parameters:
            arguments: dict[str, Any] = {**request.query_params, "stream": request.stream()}
        else:
            pieces = [piece async for piece in request.stream()]
            if "data" in parameters:
                arguments = {**request.query_params, "data": await asyncio.to_thread(b"".join, pieces)}
                pieces.clear()
            else:
                arguments = _json_fields(pieces) if len(pieces) <= 2 else await asyncio.to_thread(_json_fields, pieces)
        return Response(await call(arguments), media_type="application/json")


def add_download(routes: APIRouter, path: str, function: Callable[..., tuple[str, str | bytes | BinaryIO]]) -> None:
    """Adds a GET route for a download. `function` returns the file's name and its content."""
    call = _validated_call(function, _as_file)

    @routes.get(path)
    async def download(request: Request) -> Response:
        name, file = await call(dict(request.query_params))
        stem, _, suffix = name.rpartition(".")
        headers = {
            "Content-Disposition": f"attachment; filename*=UTF-8''{quote(f'{safe_name(stem)}.{suffix}', safe='')}",
            "Content-Length": str(file.seek(0, io.SEEK_END)),
        }
        return StreamingResponse(_read_chunks(file), media_type="application/octet-stream", headers=headers)


def _as_file(download: tuple[str, str | bytes | BinaryIO]) -> tuple[str, BinaryIO]:
    name, content = download
    content = content.encode() if isinstance(content, str) else content
    return name, io.BytesIO(content) if isinstance(content, bytes) else content


def _read_chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while piece := file.read(1 << 20):
            yield piece
