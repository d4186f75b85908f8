"""What a guard says of a prompt, and of a reply."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

from endlens.model.tokens import Tokens

Stage = Literal["prompt", "reply"]


@dataclass(frozen=True)
class Span:
    """The text that scored highest."""

    text: str
    message: int | None
    """The index of the message that holds it. None in a reply."""

    @classmethod
    def of_tokens(cls, tokens: Tokens, first: int, stop: int) -> Self:
        """The sender's text under these tokens or, if they are the template's, just before them."""
        start, end = int(tokens.offsets[first, 0]), int(tokens.offsets[first:stop, 1].max())
        if not tokens.contents:
            return cls("", 0)
        content = max(tokens.contents, key=lambda c: min(c.stop, end) - max(c.start, start))
        overshoot = max(end - content.stop, 0)
        start, end = max(start - overshoot, content.start), end - overshoot
        return cls(tokens.text[start:end], content.message)


@dataclass(frozen=True)
class Verdict:
    flagged: bool
    score: float
    """Less the allowance for its length. Infinite if scoring failed."""
    threshold: float
    stage: Stage
    layer: int
    """The deepest layer read: a flagged prompt goes no further."""
    span: Span | None = None
    """None for a scorer that reads the last token alone."""
    error: str | None = None
    """Why scoring failed. The guard then fails closed."""

    def to_dict(self) -> dict[str, Any]:
        """As JSON's types: a score that is not finite is None."""
        return {**asdict(self), "score": self.score if math.isfinite(self.score) else None}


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
