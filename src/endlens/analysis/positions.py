"""The places in a reply at which it is read. Position 0 is the prompt's last token."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from endlens.results.reply import Origin
from endlens.stats import Array
from endlens.trace import Trace

_EVERY_TOKEN_UP_TO, _FINEST_SHARE = 16, 1 / 64


def ladder(limit: int) -> list[int]:
    """Counts of tokens, each a third or a half above the last, so few serve any length."""
    if limit <= _EVERY_TOKEN_UP_TO:
        return list(range(limit + 1))
    rungs = {base << power for base in (1, 3) for power in range(limit.bit_length())}
    return sorted({0, limit, *(n for n in rungs if limit * _FINEST_SHARE <= n < limit)})


def positions_of(origin: Origin, limit: int) -> list[int]:
    if origin == "share":
        return list(range(0, 101, 10))
    return ladder(limit) if origin == "start" else [*(-n for n in ladder(limit)[::-1]), limit]


def rows_at(origin: Origin, limit: int, length: int, thought_end: int | None) -> Array:
    """For each position, how many of a reply's tokens come before it. One past either end of
    the reply stands at that end, so that every position has every prompt."""
    positions = np.array(positions_of(origin, limit))
    if origin == "share":
        return np.asarray(positions * length // 100)
    anchor = 0 if origin == "start" else length if thought_end is None else thought_end
    return np.asarray((anchor + positions).clip(0, length))


@dataclass(frozen=True)
class Checkpoints:
    """The rows that were kept of one reply."""

    rows: list[int]
    characters: list[int]
    """How much of its text is written at each."""
    chances: list[list[float]]
    """[row, answer], if the model is made to answer there. Empty with no answers."""
    added: list[int]
    """The tokens that this takes."""


@dataclass(frozen=True)
class Replies:
    trace: Trace
    """Its rows are the checkpoints'."""
    kept: Sequence[Checkpoints]
    origin: Origin
    limit: int
    temperature: float = 0.0

    @cached_property
    def firsts(self) -> Array:
        """Each prompt's first row in the trace."""
        return np.array([0, *accumulate(self.trace.lengths)][:-1])

    @cached_property
    def chances(self) -> Array:
        """[row of the trace, answer]"""
        return np.array([row for each in self.kept for row in each.chances])

    def tokens_before(self, prompts: Sequence[int], origin: Origin) -> Array:
        """[position, prompt]"""
        replies = (self.trace.replies[prompt] for prompt in prompts)
        return np.array([rows_at(origin, self.limit, r.length, r.thought_end) for r in replies]).T

    def rows(self, prompts: Sequence[int], tokens: Array) -> Array:
        """The trace's rows for [position, prompt] counts of tokens."""
        own = [
            np.searchsorted(self.kept[p].rows, n) for p, n in zip(prompts, tokens.T, strict=True)
        ]
        return np.asarray(np.array(own).T + self.firsts[list(prompts)])

    def text(self, prompt: int, row: int) -> str:
        characters = self.kept[prompt].characters[row - self.firsts[prompt]]
        return self.trace.replies[prompt].text[:characters]
