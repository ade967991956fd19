"""Keeps web pages of other origins from asking Tiller for anything, or embedding what it serves."""

import re

from starlette.requests import HTTPConnection

from api.access import Access

# These headers protect browsers that send no origin information, and responses that a browser has cached.
NO_EMBEDDING = (
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"SAMEORIGIN"),
)


def is_foreign(request: HTTPConnection, access: Access) -> bool:
    """Whether a web page that `--cors-origin` does not name made the request, other than by a link to a public path."""
    headers, path = request.headers, request.scope["path"]
    if (origin := headers.get("origin")) is not None:
        return not (_is_own(origin, request, access) or _is_named(origin, access))
    if is_from_named_page(request, access):
        return False
    is_private = path.startswith("/ui/") or "/gradio_api/" in path
    if (site := headers.get("sec-fetch-site")) is None:
        # Browsers send no Sec-Fetch headers over plain HTTP. The API is exempt, since apps put their name in Referer.
        referrer = _referring_origin(request)
        return is_private and bool(referrer) and not _is_own(referrer, request, access)
    # A page's request in CORS mode has an Origin, so one without comes from a browser extension or a desktop app.
    if site in ("same-origin", "none") or headers.get("sec-fetch-mode") == "cors":
        return False
    is_link = request.scope["method"] == "GET" and headers.get("sec-fetch-dest") == "document"
    return is_private or not is_link


def is_from_named_page(request: HTTPConnection, access: Access) -> bool:
    """Whether `--cors-origin` names the page in the Referer, which is all that an `<img>` or a `<script>` sends."""
    return _is_named(_referring_origin(request), access)


def _referring_origin(request: HTTPConnection) -> str:
    found = re.match(r"[^/]+//[^/?#]*", request.headers.get("referer", ""))
    return found[0] if found else ""


def _is_named(origin: str, access: Access) -> bool:
    return origin in access.origins or "*" in access.origins


def _is_own(origin: str, request: HTTPConnection, access: Access) -> bool:
    forwarded = request.headers.get("x-forwarded-host") if access.subpath else None
    return origin.partition("://")[2] in (request.headers.get("host", ""), forwarded)
