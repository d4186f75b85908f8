"""Responses, whole or streamed. One that is blocked is `incomplete`, for `content_filter`."""

import time
from collections.abc import AsyncIterator
from itertools import count
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse

from endlens.guard import Reply
from endlens.server.answers.common import Form, Pieces, event, shown, whole

_CUT_SHORT = {"content_filter": "content_filter", "length": "max_output_tokens"}


async def response(form: Form, pieces: Pieces) -> Response:
    begun = {
        "id": f"resp_{form.exchange.id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": form.model,
        "status": "in_progress",
        "output": [],
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
    }
    if form.stream:
        return form.streamed(_events(form, begun, pieces))
    reply = await whole(pieces)
    return JSONResponse(_ended(form, begun, reply, form.text_of(reply)))


def _part(text: str) -> dict[str, Any]:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _item(form: Form, status: str, parts: list[dict[str, Any]]) -> dict[str, Any]:
    name = f"msg_{form.exchange.id}"
    return {"id": name, "type": "message", "role": "assistant", "status": status, "content": parts}


def _ended(form: Form, begun: dict[str, Any], reply: Reply, text: str) -> dict[str, Any]:
    reason = _CUT_SHORT.get(reply.finish_reason)
    status = "incomplete" if reason else "completed"
    return begun | {
        "status": status,
        "incomplete_details": reason and {"reason": reason},
        "output": [_item(form, status, [_part(text)])],
        "usage": {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.reply_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.reply_tokens,
        },
        "verdict": shown(reply.verdict, form.settings),
    }


async def _events(form: Form, begun: dict[str, Any], pieces: Pieces) -> AsyncIterator[bytes]:
    numbers, item, text = count(), _item(form, "in_progress", []), ""
    place = {"item_id": item["id"], "output_index": 0, "content_index": 0}

    def told(kind: str, **fields: Any) -> bytes:
        return event({"type": f"response.{kind}", "sequence_number": next(numbers)} | fields, True)

    yield told("created", response=begun) + told("in_progress", response=begun)
    yield told("output_item.added", output_index=0, item=item)
    yield told("content_part.added", part=_part(""), **place)
    async for piece in pieces:
        delta = piece if isinstance(piece, str) else form.settings.refusal * piece.blocked
        if delta:
            text += delta
            yield told("output_text.delta", delta=delta, logprobs=[], **place)
        if isinstance(piece, Reply):
            ended = _ended(form, begun, piece, text)
            yield told("output_text.done", text=text, logprobs=[], **place)
            yield told("content_part.done", part=_part(text), **place)
            yield told("output_item.done", output_index=0, item=ended["output"][0])
            yield told(ended["status"], response=ended)
