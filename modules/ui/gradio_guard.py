"""Keeps Gradio, and the page, from reaching beyond this server."""

import json
from typing import Any

from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modules.errors import BadRequest
from modules.text.json_encoding import decode_json_body

_CSP = (
    b"default-src 'self' data: blob:; script-src 'self' 'unsafe-inline' 'unsafe-eval' blob:; "
    b"style-src 'self' 'unsafe-inline'; frame-ancestors 'self'"
)
_HEADERS = ((b"content-security-policy", _CSP), (b"x-accel-buffering", b"no"))
_OPEN_ROUTES = ("queue/", "run/", "heartbeat/", "cancel", "info", "app_id", "startup-events")


def _names_a_file(value: Any) -> bool:
    if isinstance(value, dict):
        return "path" in value or any(map(_names_a_file, value.values()))
    return isinstance(value, list) and any(map(_names_a_file, value))


class GradioGuard:
    """Refuses requests that name a file, because Gradio would download any URL given as one. The page sends none."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        unread: list[Message] = []
        _, is_api, route = scope["path"].partition("/gradio_api/")
        refusal = PlainTextResponse("The page does not use this.", 403)
        is_refused = is_api and not route.startswith(_OPEN_ROUTES)
        if is_api and not is_refused and scope["method"] == "POST":
            body = await Request(scope, receive).body()
            unread.append({"type": "http.request", "body": body})
            try:
                is_refused = _names_a_file(json.loads(decode_json_body(body) or "null"))
            except BadRequest as error:
                is_refused, refusal = True, PlainTextResponse(str(error), 400)
            except (ValueError, RecursionError):
                is_refused = True

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        app = refusal if is_refused else self._app
        await app(scope, receive_again, send_with_policy)
