"""The routes of the Responses API."""

import asyncio
from functools import partial
from types import MappingProxyType

from fastapi import APIRouter, HTTPException, Request, Response

from api import requests, schemas
from api.files import RequestFiles, data_url
from api.http import Json, json_response
from api.responses.answer import ResponseAnswer
from api.responses.request import Body
from api.serving import Serving, Translation, renaming
from modules.chat.images import Image
from modules.errors import BadRequest
from modules.router.loaded_model import LoadedModel
from modules.services import Services
from modules.store.responses import RecentResponses

_FIELD_NAMES = MappingProxyType(
    {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "json_schema": "text",
        "response_format": "text",
        "reasoning_effort": "reasoning",
    }
)
_ECHOED = ("instructions", "previous_response_id", "store", "max_output_tokens", "parallel_tool_calls", "truncation")
_NOT_FOUND = "was not found; Tiller keeps only the latest responses, and only until it stops"


def _items(body: Body, recent: RecentResponses) -> list[Json]:
    """Returns the whole conversation: the previous response's items, then this request's."""
    items = recent.conversation(body.previous_response_id) if body.previous_response_id else []
    if items is None:
        raise BadRequest("previous_response_id", _NOT_FOUND, "previous_response_not_found")
    for given in body.input:
        name = str(given.get("id"))[:100]
        if (item := recent.item(name) if given.get("type") == "item_reference" else given) is None:
            raise BadRequest("input", f"the item {name!r} {_NOT_FOUND}")
        items.append(item)
    return items


def _as_stored(item: Json, files: RequestFiles) -> Json:
    """Returns the item with images scaled down and documents as text, since a few photos would fill the store."""

    def smaller(part: Json) -> Json:
        if part["type"] not in ("input_image", "input_file"):
            return part
        content = files.decoded_content(part["image_url" if part["type"] == "input_image" else "file_data"] or "")
        if isinstance(content, Image):
            return {"type": "input_image", "image_url": data_url(content)}
        return {"type": "input_text", "text": content or ""}

    field = {"message": "content", "function_call_output": "output"}.get(item.get("type", "message"), "")
    return item | {field: list(map(smaller, item[field]))} if field and isinstance(item[field], list) else item


def _translation(services: Services, model: LoadedModel, given: Json) -> Translation:
    body, others = schemas.split_body(Body, given)
    items, files = _items(body, services.responses), RequestFiles(services)
    names = {ours: theirs for ours, theirs in _FIELD_NAMES.items() if ours not in given}
    with renaming(names):
        request, parsed = requests.read_dialect(services, model, body.as_chat(items), others, body.left_out(), files)
    stored = [_as_stored(item, files) for item in items] if body.store else []

    async def keep(response: Json) -> None:
        if body.store:
            await asyncio.to_thread(services.responses.add, response, stored)

    defaults = {
        "tools": [],
        "tool_choice": "auto",
        "text": {"format": {"type": "text"}},
        "reasoning": {},
        "metadata": {},
    }
    echoed = body.model_dump(include={*_ECHOED}) | {name: given.get(name, usual) for name, usual in defaults.items()}
    return Translation(request, body.stream, partial(ResponseAnswer, parsed=parsed, echoed=echoed, keep=keep), names)


def responses_routes(serving: Serving) -> APIRouter:
    routes, services = APIRouter(prefix="/v1/responses"), serving.services

    @routes.post("", openapi_extra=schemas.documented(Body))
    async def create_response(http: Request) -> Response:
        return await serving.respond(http, _translation)

    @routes.get("/{name}")
    def retrieve_response(name: str) -> Response:
        if (response := services.responses.response(name)) is None:
            raise HTTPException(404, f"This response {_NOT_FOUND}.")
        return Response(response, media_type="application/json")

    @routes.delete("/{name}")
    def delete_response(name: str) -> Response:
        if not services.responses.delete(name):
            raise HTTPException(404, f"This response {_NOT_FOUND}.")
        return json_response({"id": name, "object": "response", "deleted": True})

    return routes
