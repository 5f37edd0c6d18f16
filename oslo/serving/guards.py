"""The checks that a request passes before anything is made of its body."""

import asyncio
import hmac
import ipaddress
from urllib.parse import urlsplit

from fastapi import Request
from starlette.requests import ClientDisconnect

from oslo.serving.errors import ApiError

BODY_SECONDS = 30
GONE = 499  # as nginx logs a client that has left


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _host_in(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None


def check_caller(request: Request, api_key: str | None, is_local: bool) -> None:
    """`is_local` says whether the server listens on loopback alone."""
    if api_key is not None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode("latin-1"), api_key.encode()):
            raise ApiError("Send this server's API key, as `Authorization: Bearer KEY`.", None, 401, "invalid_api_key")
    elif (origin := request.headers.get("origin")) and not is_loopback(_host_in(origin)):
        # Or any page that is open in a browser on this machine could use the model.
        raise ApiError("Without an API key, this server takes no requests from other sites' pages.", status=403)
    elif is_local and not is_loopback(_host_in("//" + request.headers.get("host", "localhost"))):
        # A site can point its own name at this machine, and a browser then sends no Origin with a GET.
        raise ApiError("Without an API key, this server answers only to localhost and its addresses.", status=403)


async def read_body(request: Request, limit: int) -> bytes:
    too_large = ApiError(f"The body is larger than {limit} bytes.", status=413, code="body_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise ApiError(f"The body did not arrive within {BODY_SECONDS} seconds.", status=408) from None
    except ClientDisconnect:
        raise ApiError("The client has left.", status=GONE) from None
    return bytes(body)
