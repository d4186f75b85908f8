"""The connection to an engine: bytes go there, and its answer comes back as it is."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

import httpx
from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from endlens.server.answers.common import ending_on_error
from endlens.server.exchange import Exchange
from endlens.server.failures import ApiError
from endlens.server.settings import Settings

_CONNECT_SECONDS = 5
_IDLE_SECONDS = 2  # engines drop an idle connection after 5, and reusing it then would fail
_EVENT_ENDS = (b"\n\n", b"\r\n\r\n", b"\r\r")
_PASSED_ON = (b"accept", b"user-agent", b"x-request-id", b"traceparent", b"tracestate")
_OF_ONE_CONNECTION = (
    *(b"connection", b"keep-alive", b"transfer-encoding", b"content-length"),
    *(b"te", b"trailer", b"upgrade", b"proxy-authenticate", b"date", b"server"),
)


class Relay:
    def __init__(self, url: str, settings: Settings) -> None:
        self._root, self._settings = url.rstrip("/").removesuffix("/v1"), settings
        seconds = settings.upstream_timeout
        self._timeout = httpx.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS))
        # A bare transport has no cookie jar, follows no redirect and reads no proxy variable.
        limits = httpx.Limits(max_connections=None, keepalive_expiry=_IDLE_SECONDS)
        self._transport = httpx.AsyncHTTPTransport(limits=limits)

    async def forward(self, request: Request, body: bytes) -> Response:
        exchange: Exchange = request.state.exchange
        outgoing = httpx.Request(
            request.method,
            self._root + request.scope["path"],
            headers=self._headers(request),
            content=body,
            extensions={"timeout": self._timeout.as_dict()},
        )
        with _as_gateway_errors():
            answer = await self._transport.handle_async_request(outgoing)
        exchange.cleanup.push_async_callback(answer.aclose)
        response: Response
        if answer.headers.get("content-type", "").startswith("text/event-stream"):
            events = ending_on_error(exchange, _whole_events(answer))
            response = StreamingResponse(events, answer.status_code)
        else:
            whole = b"".join([chunk async for chunk in _chunks(answer)])
            response = Response(whole, answer.status_code)
        headers = ((name.lower(), value) for name, value in answer.headers.raw)
        response.raw_headers += [pair for pair in headers if pair[0] not in _OF_ONE_CONNECTION]
        return response

    async def close(self) -> None:
        await self._transport.aclose()

    def _headers(self, request: Request) -> list[tuple[bytes, bytes]]:
        # A content type of the sender's could name a charset in which the bytes read otherwise.
        headers = [(b"content-type", b"application/json"), (b"accept-encoding", b"identity")]
        names: tuple[bytes, ...] = _PASSED_ON
        if self._settings.upstream_key:
            headers.append((b"authorization", f"Bearer {self._settings.upstream_key}".encode()))
        elif not self._settings.api_key:  # then the sender's key is meant for the engine
            names += (b"authorization",)
        return headers + [pair for pair in request.headers.raw if pair[0] in names]


async def _whole_events(answer: httpx.Response) -> AsyncIterator[bytes]:
    """If the engine dies inside an event, the client gets none of that event."""
    held = b""
    async for chunk in _chunks(answer):
        held += chunk
        if end := max(held.rfind(gap) + len(gap) if gap in held else 0 for gap in _EVENT_ENDS):
            yield held[:end]
            held = held[end:]
    if held.strip():
        raise ApiError(502, "upstream_unavailable", "The engine's stream ended inside an event.")


async def _chunks(answer: httpx.Response) -> AsyncIterator[bytes]:
    with _as_gateway_errors():
        async for chunk in answer.aiter_raw():
            yield chunk


@contextmanager
def _as_gateway_errors() -> Iterator[None]:
    try:
        yield
    except httpx.TimeoutException:
        raise ApiError(504, "upstream_timeout", "The engine did not answer in time.") from None
    except httpx.TransportError as error:
        message = f"The connection to the engine failed ({type(error).__name__})."
        raise ApiError(502, "upstream_unavailable", message) from None
