"""What a request must pass before it reaches the model: host, origin, key, size and a place in the queue."""

import asyncio
import hmac
import ipaddress
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 2**20
STALLED_S = 30  # a client that neither sends nor reads for this long loses its place


def error_response(status: int, message: str, headers: dict[str, str] | None = None) -> JSONResponse:
    kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, "invalid_request_error")
    return JSONResponse({"error": {"message": message, "type": kind}}, status, headers)


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


class Guard:
    def __init__(self, app: ASGIApp, key: str | None, hosts: Collection[str], queue: int) -> None:
        self._app, self._key, self._hosts, self._queue = app, key, {host.lower() for host in hosts}, queue
        self._admitted = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if refusal := self._refusal(scope["method"], scope["path"], Headers(scope=scope)):
            return await refusal(scope, receive, send)
        queued = scope["method"] == "POST"
        self._admitted += queued
        body_deadline: float | None = asyncio.get_running_loop().time() + STALLED_S

        async def receive_in_time() -> Message:
            nonlocal body_deadline
            try:
                async with asyncio.timeout_at(body_deadline):
                    message = await receive()
            except TimeoutError:
                return {"type": "http.disconnect"}
            body_deadline = body_deadline if message.get("more_body") else None
            return message

        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(STALLED_S):
                await send(message)

        try:
            with suppress(TimeoutError, ClientDisconnect):
                await self._app(scope, receive_in_time, send_in_time)
        finally:
            self._admitted -= queued

    def _refusal(self, method: str, path: str, headers: Headers) -> JSONResponse | None:
        authority = headers.get("host", "")
        try:
            host, origin = (
                urlsplit(f"//{authority}").hostname or "",
                urlsplit(headers.get("origin", f"//{authority}")).netloc,
            )
        except ValueError:
            host, origin = "", ""
        # A name that we do not know may be a stranger's, pointed at this machine. A bare address cannot be.
        if not (is_loopback(host) or host in self._hosts or (self._key and _address(host))):
            return error_response(403, "This Host is not served. Start the server with --allowed-host NAME to add it.")
        if origin != authority:
            return error_response(403, "Requests from another site's pages are refused.")
        given = headers.get("authorization", "").removeprefix("Bearer ")
        if self._key and path.startswith("/v1/") and not hmac.compare_digest(given.encode(), self._key.encode()):
            return error_response(401, "The API key is missing or wrong. Send it as Authorization: Bearer KEY.")
        if method != "POST":
            return None
        if not (length := headers.get("content-length", "")).isdecimal() or "transfer-encoding" in headers:
            return error_response(411, "Send the request with a Content-Length.")
        if int(length) > MAX_BODY_BYTES:
            return error_response(413, f"The request is over the limit of {MAX_BODY_BYTES:,} bytes. Send less.")
        if self._admitted >= self._queue:
            return error_response(
                429, f"The queue is full, at {self._queue} requests. Try again shortly.", {"Retry-After": "1"}
            )
        return None
