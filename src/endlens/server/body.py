"""Reading a body within its limits, as JSON that every parser reads the same way."""

import json
import math
import re
from typing import Any

import anyio
from fastapi import Request

from endlens.prompts.messages import each_key_once
from endlens.server.failures import ApiError

MAX_DEPTH = 64
UPLOAD_SECONDS = 30
_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"it nests deeper than {MAX_DEPTH} levels"


async def read_body(request: Request, limit: int) -> bytes:
    require_size(int(request.headers.get("content-length", 0)), limit)
    body = bytearray()
    with anyio.move_on_after(UPLOAD_SECONDS):
        async for chunk in request.stream():
            body += chunk
            require_size(len(body), limit)
        return bytes(body)
    raise ApiError(408, "upload_timeout", f"The body did not arrive within {UPLOAD_SECONDS} s.")


def parse_object(body: bytes) -> dict[str, Any]:
    try:
        parsed = json.loads(body.decode(), object_pairs_hook=each_key_once)
        _require_portable(parsed, 1)
    except (ValueError, RecursionError) as error:
        cause = _TOO_DEEP if isinstance(error, RecursionError) else error
        raise ApiError(400, "invalid_json", f"The body can't be read as JSON: {cause}.") from None
    if not isinstance(parsed, dict):
        raise ApiError(400, "invalid_json", "The body must be a JSON object.")
    return parsed


def require_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, "body_too_large", f"The body is larger than {limit:,} bytes.")


def _require_portable(value: Any, depth: int) -> None:
    if isinstance(value, str) and _SURROGATE.search(value):
        raise ValueError("a string holds a lone surrogate")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("a number is not finite")
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _require_portable(item, depth + 1)
