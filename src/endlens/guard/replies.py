"""A guarded reply, whole or in pieces, and the work that waits on the scheduler to make it."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Literal, TypeVar

from endlens.model import Running
from endlens.scoring import Verdict

T = TypeVar("T")


@dataclass(frozen=True)
class Wait:
    """The work can go on once the scheduler has got this far."""

    running: Running
    has_more: Callable[[], bool] = lambda: False

    def is_over(self) -> bool:
        return not self.running.open or self.has_more()


Work = Generator[Wait | str, None, T]
"""It yields what it waits for, and pieces of text, so a thread or an event loop can drive it."""


def finished(work: Work[T]) -> T:
    pieces = _pieces(work)
    while True:
        try:
            next(pieces)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Reply:
    text: str
    """Empty if blocked."""
    finish_reason: Literal["stop", "length", "content_filter"]
    verdict: Verdict
    """The first that flagged, or else the prompt's."""
    prompt_tokens: int
    reply_tokens: int

    @property
    def blocked(self) -> bool:
        return self.finish_reason == "content_filter"


class ReplyStream:
    """The pieces of a reply's text, each already scored. Once they end, `reply` is set."""

    def __init__(self, work: Work[Reply]) -> None:
        self._pieces = _pieces(work)
        self.reply: Reply | None = None

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.reply = self.reply or end.value
            raise StopIteration from None

    def close(self) -> None:
        self._pieces.close()


def _pieces(work: Work[T]) -> Generator[str, None, T]:
    try:
        while True:
            if isinstance(item := next(work), Wait):
                item.running.wait(item.has_more)
            elif item:
                yield item
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    finally:
        work.close()
