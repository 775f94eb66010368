"""What a request must pass before it reaches the model: host, origin, key, size and a place in the queue."""

import asyncio
import hmac
import ipaddress
import json
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 2**20
STALLED_S = 30  # a client that neither sends nor reads for this long loses its place
PAGE_FILES = {
    "/": ("page.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
_TOO_LARGE = f"The request is over the limit of {MAX_BODY_BYTES:,} bytes. Send less."
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(HTTPException):
    """An error in OpenAI's form, where `param` names the field at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message, {"Retry-After": "1"} if status == 429 else None)
        kind = _ERROR_TYPES.get(status, "invalid_request_error")
        self.body = json.dumps({"error": {"message": message, "type": kind, "param": param, "code": code}})

    def response(self) -> Response:
        return Response(self.body, self.status_code, self.headers, "application/json")


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


class AccessControl:
    def __init__(self, app: ASGIApp, key: str | None, hosts: Collection[str], queue: int) -> None:
        self._app, self._key, self._hosts, self._queue = app, key, {host.lower() for host in hosts}, queue
        self._admitted = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        assert scope["type"] == "http"  # the server runs without WebSockets and lifespan events
        if refusal := self._refusal(scope["method"], scope["path"], Headers(scope=scope)):
            return await refusal.response()(scope, receive, send)
        queued = scope["method"] == "POST"
        self._admitted += queued
        body_deadline: float | None = asyncio.get_running_loop().time() + STALLED_S
        body_bytes = 0

        async def receive_in_time() -> Message:
            nonlocal body_deadline, body_bytes
            try:
                async with asyncio.timeout_at(body_deadline):
                    message = await receive()
            except TimeoutError:
                return {"type": "http.disconnect"}
            body_deadline = body_deadline if message.get("more_body") else None
            body_bytes += len(message.get("body", b""))
            if body_bytes > MAX_BODY_BYTES:  # a chunked body states no length
                raise ApiError(413, _TOO_LARGE)
            return message

        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(STALLED_S):
                await send(message)

        try:
            with suppress(TimeoutError, ClientDisconnect, asyncio.CancelledError):  # the last, as the server exits
                await self._app(scope, receive_in_time, send_in_time)
        finally:
            self._admitted -= queued

    def _refusal(self, method: str, path: str, headers: Headers) -> ApiError | None:
        authority = headers.get("host", "")
        try:
            host = urlsplit(f"//{authority}").hostname or ""
            origin = urlsplit(headers.get("origin", f"//{authority}")).netloc
        except ValueError:
            host, origin = "", ""
        # A name that we do not know may be a stranger's, pointed at this machine. A bare address cannot be.
        if not (is_loopback(host) or host in self._hosts or (self._key and _address(host))):
            return ApiError(403, "This Host is not served. Start the server with --allowed-host NAME to add it.")
        if origin != authority:
            return ApiError(403, "Requests from another site's pages are refused.")
        given = headers.get("authorization", "").removeprefix("Bearer ")
        if self._key and path not in PAGE_FILES and not hmac.compare_digest(given.encode(), self._key.encode()):
            return ApiError(401, "The API key is missing or wrong. Send it as Authorization: Bearer KEY.")
        if method != "POST":
            return None
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return ApiError(413, _TOO_LARGE)
        if self._admitted >= self._queue:
            return ApiError(429, f"The queue is full, at {self._queue} requests. Try again shortly.")
        return None
