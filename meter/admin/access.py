"""Who may use the admin port, and what a browser may do with its answers."""

import base64
import hmac
import ipaddress
import re

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

OPEN_PATHS = ("/healthz", "/readyz")

_HOST = re.compile(r"(?:\[(?P<v6>[0-9a-f:]+)\]|(?P<name>[^:]+))(?::\d*)?")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "Server": "meter",
}


def guard(token: str | None) -> Middleware:
    """With no token, the Host is checked: a web site can point its own name at loopback, and then read it."""

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path in OPEN_PATHS:
            return await handler(request)
        if token and not hmac.compare_digest(_offered(request.headers.get("Authorization", "")), token.encode()):
            raise web.HTTPUnauthorized(
                text="send METER_ADMIN_TOKEN as a Bearer token, or as the password with any user name\n",
                headers={"WWW-Authenticate": 'Basic realm="meter"'},
            )
        if not token and not _is_loopback(request.headers.get("Host", "")):
            raise web.HTTPForbidden(text="use localhost or 127.0.0.1; any other Host needs METER_ADMIN_TOKEN set\n")
        return await handler(request)

    return check


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def _offered(authorization: str) -> bytes:
    scheme, _, credentials = authorization.partition(" ")
    try:
        if scheme.lower() == "basic":
            return base64.b64decode(credentials).partition(b":")[2]
        return credentials.strip().encode() if scheme.lower() == "bearer" else b""
    except ValueError:
        return b""


def _is_loopback(host: str) -> bool:
    if not (parts := _HOST.fullmatch(host.lower())):
        return False
    try:
        return (
            parts["name"] in ("localhost", "localhost.")
            or ipaddress.ip_address(parts["v6"] or parts["name"]).is_loopback
        )
    except ValueError:
        return False
