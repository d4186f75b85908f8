"""One request and its answer, as the routes and the log see it."""

import uuid
from collections.abc import Mapping
from contextlib import AsyncExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Self

from endlens.guard import Verdict
from endlens.server.failures import ApiError, as_api_error

_LONGEST_ID = 200
current: ContextVar["Exchange"] = ContextVar("exchange")


@dataclass
class Exchange:
    """Routes find it as `request.state.exchange`."""

    id: str
    callers_id: str | None
    body: bytes = b""
    cleanup: AsyncExitStack = field(default_factory=AsyncExitStack)
    """Unwinds however the request ends, which a generator that streams an answer may not."""
    status: int | None = None
    is_stream: bool = False
    error: ApiError | None = None
    answered: bool = False
    guard: str | None = None
    """The digest of the guard that judged it."""
    verdicts: list[Verdict] = field(default_factory=list)
    unjudged: str | None = None
    """Under --monitor, the code of the 400 that it would have got."""

    @classmethod
    def of(cls, headers: Mapping[str, str]) -> Self:
        return cls(uuid.uuid4().hex, headers.get("x-request-id", "")[:_LONGEST_ID] or None)

    def fail(self, error: Exception) -> ApiError:
        failure = as_api_error(error)
        # A copy with no traceback, which would tie this exchange and its body into a cycle.
        self.error = ApiError(
            failure.status, failure.code, str(failure), failure.param, failure.headers
        )
        return self.error


def note_verdict(verdict: Verdict) -> None:
    """A served guard's `on_verdict`."""
    current.get().verdicts.append(verdict)
