"""Signs the page in and out. A cookie holds the key, so that the page's requests need no header."""

from pathlib import Path
from urllib.parse import parse_qs, quote_from_bytes, unquote_to_bytes

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response

from api.access import Access, is_one_of

_COOKIE = "tiller_key"


def keys_in_cookie(request: Request) -> list[bytes]:
    """Returns the cookie's key both decoded and as it stands, since earlier releases did not percent-encode it."""
    value = request.cookies.get(_COOKIE, "")
    return [unquote_to_bytes(value), value.encode()]


async def sign_in(request: Request, access: Access) -> Response:
    """Answers with the form that asks for the key, or sets the cookie if the request brings the right key."""
    form = await request.body() if request.headers.get("content-length", "").isdecimal() else b""
    key = parse_qs(form.decode(errors="replace")).get("key", [""])[0].strip().encode()
    if not is_one_of(key, access.api_key, access.admin_key):
        page = Path(__file__).with_name("sign_in.html").read_text(encoding="utf-8")
        return HTMLResponse(page.replace(" hidden", "") if key else page, 401)
    response = RedirectResponse("./", 303)
    # A cookie can hold only ASCII.
    response.set_cookie(_COOKIE, quote_from_bytes(key, safe=""), max_age=365 * 86400, httponly=True, samesite="strict")
    return response


def sign_in_routes(access: Access) -> APIRouter:
    routes = APIRouter(prefix="/ui/access", include_in_schema=False)

    @routes.post("/status")
    async def status(request: Request) -> Response:
        return JSONResponse({"can_sign_out": bool(access.api_key) and _COOKIE in request.cookies})

    @routes.post("/sign_out")
    async def sign_out() -> Response:
        response = JSONResponse(None)
        response.delete_cookie(_COOKIE, httponly=True, samesite="strict")
        return response

    return routes
