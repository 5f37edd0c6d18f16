"""Hides a web application below a path that cannot be guessed, since every user of a machine reaches its loopback.

A cookie would not do: a browser sends it to all the ports of a host.
"""

import secrets
from collections.abc import Collection

from starlette.datastructures import MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose


class SecretPath:
    """ASGI middleware that serves the application at `/SECRET/`. Of all other paths, only `open_paths` reach it."""

    def __init__(self, app: ASGIApp, secret: str, open_paths: Collection[str] = ()) -> None:
        self._app = app
        self._secret = secret
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_without_referrer(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Referrer-Policy"] = "same-origin"
            await send(message)

        if scope["type"] == "lifespan" or scope["path"] in self._open_paths:
            await self._app(scope, receive, send)
        elif self._has_secret(scope["path"]):
            await self._app({**scope, "root_path": f"/{self._secret}"}, receive, send_without_referrer)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        else:
            await PlainTextResponse("Open the whole address that the run printed.", 401)(scope, receive, send)

    def _has_secret(self, path: str) -> bool:
        first = path.removeprefix("/").partition("/")[0]
        return secrets.compare_digest(first.encode(errors="replace"), self._secret.encode())
