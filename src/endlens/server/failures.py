"""Failures in OpenAI's shape."""

import json
import logging
import traceback
from collections.abc import Mapping
from typing import Any

from fastapi import Response

from endlens.errors import InputError

log = logging.getLogger(__name__)


class ApiError(Exception):
    """Its message may quote the request, so it goes to the sender and not to the log."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.headers = status, code, param, headers

    @property
    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    @property
    def event(self) -> bytes:
        """As the end of a stream."""
        return f"data: {json.dumps(self.body)}\n\n".encode()

    def response(self) -> Response:
        return Response(json.dumps(self.body), self.status, self.headers, "application/json")


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError(400, "invalid_prompt", str(error))
    # The frames alone: an exception's message may hold a prompt.
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("A request failed with %s:\n%s", type(error).__name__, frames)
    return ApiError(500, "internal_error", "The server failed. Its log says where.")
