"""Serves Tiller under a reverse proxy's path prefix, whether or not the proxy strips that prefix."""

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class Subpath:
    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app, self._prefix = app, prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, path = self._app, scope.get("path", "")
        if path == self._prefix:  # The page's URLs are relative, so its own must end with a slash.
            app = RedirectResponse(f"{self._prefix}/")
        elif path.startswith(f"{self._prefix}/"):
            size = len(self._prefix)
            scope = {**scope, "path": path[size:], "raw_path": scope["raw_path"][size:]}
        await app(scope, receive, send)
