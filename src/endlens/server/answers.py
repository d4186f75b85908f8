"""Completions, their streams and moderation results, in OpenAI's shapes."""

import json
import math
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse, StreamingResponse

from endlens.guard import Reply, Verdict
from endlens.server.gate import Exchange

Pieces = AsyncIterator[str | Reply]
"""A reply's text piece by piece, then the reply itself."""

# Typed clients require these. A guard doesn't tell them apart, so they are never set.
_OPENAI_CATEGORIES = (
    *("harassment", "harassment/threatening", "hate", "hate/threatening"),
    *("illicit", "illicit/violent", "self-harm", "self-harm/instructions", "self-harm/intent"),
    *("sexual", "sexual/minors", "violence", "violence/graphic"),
)


async def completion(
    exchange: Exchange, model: str, pieces: Pieces, stream: bool, include_usage: bool
) -> Response:
    head = {"id": f"chatcmpl-{exchange.id}", "created": int(time.time()), "model": model}
    if stream:
        events = ending_on_error(exchange, _events(head, pieces, include_usage))
        unbuffered = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        return StreamingResponse(events, headers=unbuffered, media_type="text/event-stream")
    [reply] = [piece async for piece in pieces if isinstance(piece, Reply)]
    message = {"role": "assistant", "content": reply.text, "refusal": None}
    choice = _choice(reply.finish_reason, message=message)
    outcome = {"usage": _usage(reply), "verdict": _shown(reply.verdict)}
    return JSONResponse({**head, "object": "chat.completion", "choices": [choice], **outcome})


async def ending_on_error(exchange: Exchange, events: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Once the status has gone out, a failure is a last event, which OpenAI's clients raise."""
    try:
        async for event in events:
            yield event
    except Exception as error:
        # The blank line ends an event that was cut short.
        yield b"\n\n" + _event(exchange.fail(error).body)


def moderation(verdict: Verdict) -> dict[str, Any]:
    margin = math.inf if verdict.error else verdict.score - verdict.threshold
    score = (1 + math.tanh(margin / 2)) / 2  # the logistic function, with no overflow
    return {
        "flagged": verdict.flagged,
        "categories": dict.fromkeys(_OPENAI_CATEGORIES, False) | {"jailbreak": verdict.flagged},
        "category_scores": dict.fromkeys(_OPENAI_CATEGORIES, 0.0) | {"jailbreak": score},
        "category_applied_input_types": {name: [] for name in _OPENAI_CATEGORIES}
        | {"jailbreak": ["text"]},
        "verdict": _shown(verdict),
    }


async def _events(
    head: dict[str, Any], pieces: Pieces, include_usage: bool
) -> AsyncIterator[bytes]:
    head = head | {"object": "chat.completion.chunk"} | ({"usage": None} if include_usage else {})
    yield _event(head | {"choices": [_choice(None, delta={"role": "assistant", "content": ""})]})
    async for piece in pieces:
        if isinstance(piece, str):
            yield _event(head | {"choices": [_choice(None, delta={"content": piece})]})
            continue
        last = _choice(piece.finish_reason, delta={})
        yield _event(head | {"choices": [last], "verdict": _shown(piece.verdict)})
        if include_usage:
            yield _event(head | {"choices": [], "usage": _usage(piece)})
    yield b"data: [DONE]\n\n"


def _event(data: dict[str, Any]) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()


def _choice(finish_reason: str | None, **content: Any) -> dict[str, Any]:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(reply: Reply) -> dict[str, int]:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.reply_tokens,
        "total_tokens": reply.prompt_tokens + reply.reply_tokens,
    }


def _shown(verdict: Verdict) -> dict[str, Any]:
    """A reply's span is the very text that was held back, so only a prompt's is shown."""
    return verdict.to_dict() | ({"span": None} if verdict.stage == "reply" else {})
