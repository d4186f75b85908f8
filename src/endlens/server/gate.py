"""What every request passes: the key, the queue, the body limit, and a watch for its client."""

import asyncio
import hmac
import re
import time

import anyio
from fastapi import Request
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from endlens.server.body import read_body
from endlens.server.exchange import Exchange, current
from endlens.server.failures import ApiError
from endlens.server.records import Records
from endlens.server.settings import Settings

WRITE_SECONDS = 30
_LOOPBACK_NAME = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", re.IGNORECASE)


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings, records: Records) -> None:
        self._app, self._settings, self._records = app, settings, records
        self._in_progress = 0
        records.in_progress.set_function(lambda: self._in_progress)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, started = Request(scope, receive), time.monotonic()
        exchange = request.state.exchange = Exchange.of(request.headers)
        entered = current.set(exchange)

        async def send_noted(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                headers = MutableHeaders(scope=message)
                headers.setdefault("x-request-id", exchange.id)
                exchange.is_stream = headers.get("content-type", "").startswith("text/event-stream")
            with anyio.move_on_after(WRITE_SECONDS) as writing:
                await send(message)
            if (
                writing.cancelled_caught
            ):  # it has stopped reading, and would keep its place for good
                raise ClientDisconnect
            if message["type"] == "http.response.body" and not message.get("more_body"):
                exchange.answered = True

        try:
            async with anyio.create_task_group() as tasks:
                body_read = anyio.Event()
                tasks.start_soon(_cancel_on_leaving, receive, body_read, tasks.cancel_scope)
                await self._answer(request, exchange, body_read, send_noted)
                tasks.cancel_scope.cancel()
        except asyncio.CancelledError:  # the time to drain is up, and uvicorn would answer 500
            exchange.error = ApiError(503, "shutting_down", "The server is stopping. Try again.")
            if exchange.status is None:
                await exchange.error.response()(scope, _receive_nothing, send_noted)
            elif exchange.is_stream and not exchange.answered:
                with anyio.move_on_after(1):
                    await send({"type": "http.response.body", "body": exchange.error.event})
        finally:
            with anyio.CancelScope(shield=True):
                await exchange.cleanup.aclose()
            self._records.request(scope["path"], time.monotonic() - started, exchange)
            current.reset(entered)

    async def _answer(
        self, request: Request, exchange: Exchange, body_read: anyio.Event, send: Send
    ) -> None:
        try:
            if request.scope["path"] != "/health":
                self._require_program(request)
                self._require_key(request)
            if request.method == "POST":
                self._admit(exchange)
                exchange.body = await read_body(request, self._settings.largest_body)
            body_read.set()
            await self._app(request.scope, _receive_nothing, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = exchange.fail(error)
            if exchange.status is None:
                await failure.response()(request.scope, _receive_nothing, send)

    def _require_program(self, request: Request) -> None:
        """A page could otherwise use a keyless server on its visitor's machine, by its address or
        by a name of the page's own that resolves to it."""
        headers = request.headers
        is_foreign = not _LOOPBACK_NAME.fullmatch(headers.get("host", "localhost"))
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise ApiError(403, "browser_request", "This server does not answer web pages.")
        if is_foreign and not self._settings.api_key:
            message = "With no API key, this server answers only as localhost or 127.0.0.1."
            raise ApiError(403, "foreign_host", message)

    def _require_key(self, request: Request) -> None:
        is_operators = request.scope["path"] == "/metrics" and self._settings.metrics_key
        if key := is_operators or self._settings.api_key:
            require_key(request, key)

    def _admit(self, exchange: Exchange) -> None:
        if self._in_progress >= self._settings.queue_depth:
            message = f"{self._in_progress} requests are in progress. Try again shortly."
            raise ApiError(429, "queue_full", message, headers={"retry-after": "1"})
        self._in_progress += 1
        exchange.cleanup.callback(self._release)

    def _release(self) -> None:
        self._in_progress -= 1


def require_key(request: Request, key: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if not hmac.compare_digest(given.strip().encode(), key.encode()) or scheme.lower() != "bearer":
        message = "Give this server's key, as 'Authorization: Bearer KEY'."
        raise ApiError(401, "invalid_api_key", message, headers={"www-authenticate": "Bearer"})


async def _cancel_on_leaving(
    receive: Receive, body_read: anyio.Event, work: anyio.CancelScope
) -> None:
    await body_read.wait()
    while (await receive())["type"] != "http.disconnect":
        pass
    work.cancel()


async def _receive_nothing() -> Message:
    """The gate has read the body, and is the one to hear of a disconnect."""
    await anyio.sleep_forever()
    raise AssertionError
