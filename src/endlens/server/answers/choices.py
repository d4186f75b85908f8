"""Chat completions and completions, whole or streamed."""

import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse

from endlens.guard import Reply
from endlens.server.answers.common import Form, Pieces, event, shown, whole


async def chat_completion(form: Form, pieces: Pieces) -> Response:
    head = _head(form, "chatcmpl", "chat.completion")
    if form.stream:
        return form.streamed(_events(form, head | {"object": "chat.completion.chunk"}, [pieces]))
    reply = await whole(pieces)
    message = {"role": "assistant", "content": form.text_of(reply), "refusal": None}
    return _answer(form, head, [_choice(0, reply.finish_reason, message=message)], [reply])


async def completion(form: Form, each_prompt: Sequence[Pieces]) -> Response:
    head = _head(form, "cmpl", "text_completion")
    if form.stream:
        return form.streamed(_events(form, head, each_prompt))
    replies = [await whole(pieces) for pieces in each_prompt]
    choices = [_choice(i, r.finish_reason, text=form.text_of(r)) for i, r in enumerate(replies)]
    return _answer(form, head, choices, replies)


def _head(form: Form, prefix: str, kind: str) -> dict[str, Any]:
    name = f"{prefix}-{form.exchange.id}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": form.model}


def _answer(form: Form, head: dict[str, Any], choices: list[Any], replies: list[Reply]) -> Response:
    verdict = max((reply.verdict for reply in replies), key=lambda each: each.flagged)
    outcome = {"usage": _usage(replies), "verdict": shown(verdict, form.settings)}
    return JSONResponse(head | {"choices": choices} | outcome)


async def _events(
    form: Form, head: dict[str, Any], streams: Sequence[Pieces]
) -> AsyncIterator[bytes]:
    is_chat, replies = head["object"] != "text_completion", []
    head = head | ({"usage": None} if form.include_usage else {})

    def chunk(index: int, text: str, reason: str | None = None, **delta: str) -> dict[str, Any]:
        delta |= {} if reason else {"content": text}
        content = {"delta": delta} if is_chat else {"text": text}
        return head | {"choices": [_choice(index, reason, **content)]}

    if is_chat:
        yield event(chunk(0, "", role="assistant"))
    for index, pieces in enumerate(streams):
        async for piece in pieces:
            if isinstance(piece, str):
                yield event(chunk(index, piece))
                continue
            replies.append(piece)
            if piece.blocked and form.settings.refusal:
                yield event(chunk(index, form.settings.refusal))
            last = chunk(index, "", piece.finish_reason)
            yield event(last | {"verdict": shown(piece.verdict, form.settings)})
    if form.include_usage:
        yield event(head | {"choices": [], "usage": _usage(replies)})
    yield b"data: [DONE]\n\n"


def _choice(index: int, finish_reason: str | None, **content: Any) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(replies: Sequence[Reply]) -> dict[str, int]:
    read, written = (
        sum(getattr(r, name) for r in replies) for name in ("prompt_tokens", "reply_tokens")
    )
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
