"""What the answers of all routes share."""

import json
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse

from endlens.guard import Reply, Verdict
from endlens.server.exchange import Exchange
from endlens.server.settings import Settings

Pieces = AsyncIterator[str | Reply]
"""A reply's text piece by piece, then the reply itself."""

_FOR_SENDERS = ("flagged", "stage", "category", "message", "left_out")


@dataclass(frozen=True)
class Form:
    """How a request asked to be answered."""

    exchange: Exchange
    settings: Settings
    model: str
    stream: bool
    include_usage: bool = False

    def text_of(self, reply: Reply) -> str:
        return self.settings.refusal if reply.blocked else reply.text

    def streamed(self, events: AsyncIterator[bytes]) -> Response:
        unbuffered = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        guarded = ending_on_error(self.exchange, events)
        return StreamingResponse(guarded, headers=unbuffered, media_type="text/event-stream")


async def whole(pieces: Pieces) -> Reply:
    [reply] = [piece async for piece in pieces if isinstance(piece, Reply)]
    return reply


async def ending_on_error(exchange: Exchange, events: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Once the status has gone out, a failure is a last event, which OpenAI's clients raise."""
    try:
        async for each in events:
            yield each
    except Exception as error:
        yield exchange.fail(error).event


def event(data: dict[str, Any], named: bool = False) -> bytes:
    name = f"event: {data['type']}\n" if named else ""
    return f"{name}data: {json.dumps(data)}\n\n".encode()


def shown(verdict: Verdict, settings: Settings) -> dict[str, Any]:
    """Scores and spans would let a sender tune an attack."""
    fields = verdict.to_dict()
    if not settings.show_scores:
        return {name: fields[name] for name in _FOR_SENDERS}
    # A reply's span is the very text that was held back, and an error's may hold anything.
    span = fields["span"] if verdict.stage == "prompt" else None
    return fields | {"span": span, "error": verdict.error and verdict.error.partition(":")[0]}
