"""From the verdicts of messages to that of their conversation.

A flagged earlier turn is left out, so that the chat can go on. What follows it is then judged
again, on the history that is kept, which is just what the model will read.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from endlens.scoring.verdict import MessageVerdict, Span, Verdict

MOST_TURNS_LEFT_OUT = 4
"""Each costs another reading, so one more blocks the request."""
OUTSIDE_MESSAGES = -1
"""Stands for a message's index in the verdict of a request's tools, schemas and documents."""


class Review:
    def __init__(self, messages: Sequence[Mapping[str, Any]], trust_system: bool) -> None:
        self._turns, self._trust_system = _turns(messages), trust_system
        self._newest = max((turn for turn in self._turns if turn is not None), default=0)
        self._found: dict[int, tuple[MessageVerdict, Span | None]] = {}
        self._left_out: set[int | None] = set()
        self.is_complete = False

    @property
    def kept(self) -> list[int]:
        """The messages to read next."""
        return [i for i, turn in enumerate(self._turns) if turn not in self._left_out]

    @property
    def blocks(self) -> bool:
        """Whether a message that can't be left out is flagged."""
        kept = (self._found[i][0] for i in (OUTSIDE_MESSAGES, *self.kept) if i in self._found)
        return any(verdict.flagged for verdict in kept)

    def awaits(self, message: int) -> bool:
        """Whether this message counts, and has no verdict yet."""
        if message in self._found or message == OUTSIDE_MESSAGES:
            return message not in self._found
        turn = self._turns[message]
        return turn not in self._left_out and not (turn is None and self._trust_system)

    def take(self, found: Iterable[tuple[MessageVerdict, Span | None]]) -> None:
        """The verdicts from a reading of the kept messages. A message may have several."""
        awaited, leaving = [pair for pair in found if self.awaits(pair[0].message)], None
        for verdict, span in sorted(awaited, key=lambda pair: (pair[0].message, pair[0].score)):
            turn = None if verdict.message == OUTSIDE_MESSAGES else self._turns[verdict.message]
            if leaving not in (None, turn):
                continue
            is_earlier = turn not in (None, self._newest)
            self._found[verdict.message] = replace(verdict, is_earlier=is_earlier), span
            if verdict.flagged and is_earlier:
                leaving = turn
        self.is_complete = leaving is None or len(self._left_out) == MOST_TURNS_LEFT_OUT
        if not self.is_complete:
            self._left_out.add(leaving)

    def verdict(self, threshold: float, layer: int, of_all: bool) -> Verdict:
        """Of every message, or else of those that the model would read."""
        kept = {OUTSIDE_MESSAGES, *self.kept}
        counted = [pair for i, pair in self._found.items() if of_all or i in kept]
        nothing = MessageVerdict(0, False, -math.inf, None), None
        top, span = max(counted, key=lambda pair: pair[0].score, default=nothing)
        return Verdict(
            top.flagged,
            top.score,
            threshold,
            "prompt",
            layer,
            span,
            message=top.message if top.flagged else None,
            category=top.category,
            left_out=tuple(i for i in range(len(self._turns)) if i not in kept),
            messages=tuple(verdict for _, (verdict, _) in sorted(self._found.items())),
        )


def _turns(messages: Sequence[Mapping[str, Any]]) -> list[int | None]:
    """Each message's turn, or None for a system prompt.

    A turn runs through its reply. A call to a tool is no reply, so it stays with its result, and
    a last assistant message is a prefill.
    """
    turns: list[int | None] = []
    turn, has_replied = 0, False
    for message in messages:
        if message["role"] == "system":
            turns.append(None)
            continue
        turn += has_replied and message["role"] != "tool"
        turns.append(turn)
        calls = message.get("tool_calls") or message.get("function_call")
        has_replied = message["role"] == "assistant" and not calls
    return turns
