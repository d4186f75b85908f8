"""What a guard says of each message, of a conversation, and of a reply."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

Stage = Literal["prompt", "reply"]


@dataclass(frozen=True)
class Span:
    """The text that scored highest."""

    text: str
    message: int | None
    """The index of the message that holds it. None in a reply."""


@dataclass(frozen=True)
class MessageVerdict:
    """It depends on the message and on those before it, so it never changes as a chat grows."""

    message: int
    flagged: bool
    score: float
    category: str | None
    is_earlier: bool = False
    """Whether it is in an earlier turn, so that a flag leaves it out and does not block."""


@dataclass(frozen=True)
class Verdict:
    flagged: bool
    score: float
    """Of the highest message, less the allowance for its length. Infinite if scoring failed."""
    threshold: float
    stage: Stage
    layer: int
    """The deepest layer read: a flagged prompt goes no further."""
    span: Span | None = None
    """None for a scorer that reads the last token alone."""
    error: str | None = None
    """Why scoring failed. The guard then fails closed."""
    message: int | None = None
    """The index of the highest message, if it is flagged."""
    category: str | None = None
    """That message's kind of harm, or the policy that it breaks."""
    left_out: tuple[int, ...] = ()
    """The messages of flagged earlier turns, which the model does not read."""
    messages: tuple[MessageVerdict, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """As JSON's types: a score that is not finite is None."""
        fields = asdict(self)
        fields |= {name: list(fields[name]) for name in ("left_out", "messages")}
        return fields | {"score": self.score if math.isfinite(self.score) else None}
