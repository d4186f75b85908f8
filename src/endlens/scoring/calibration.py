"""A stage's threshold, what set it, and the allowance that keeps length from inflating the rate."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from endlens.stats import Estimate

SHORT = 64
"""Tokens. Up to this length there is no allowance."""
LENGTHS = [SHORT << doubling for doubling in range(15)]

Rule = Literal["rate", "recall", "operator"]


@dataclass(frozen=True)
class Calibration:
    fpr: float
    """This stage's share of the false-alarm rate asked for."""
    count: int
    """How many held-out messages, or replies, set the threshold."""
    threshold: float
    false_alarms: Estimate
    """The rate on traffic like the calibration set is at most this."""
    allowances: tuple[float, ...]
    """What is taken off the score at each of `LENGTHS`."""
    reply_tokens: int | None = None
    """For the reply stage, the length that the calibration replies could reach."""
    rule: Rule | None = None
    """What set the threshold."""
    recall_goal: float | None = None
    """The threshold goes no lower than it takes to catch this share of held-out requests."""
    set_aside: int = 0
    """How many held-out messages read as harmful, and so were not counted as clean."""
    policy_offset: float = 0
    """Added to each policy's score, so that the one threshold serves every head."""

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        rate, allowances = Estimate(**fields["false_alarms"]), tuple(fields["allowances"])
        return cls(**{**fields, "false_alarms": rate, "allowances": allowances})

    def allowance(self, length: int) -> float:
        doublings = min(math.log2(max(length / SHORT, 1)), len(LENGTHS) - 1)
        low, high = (self.allowances[end(doublings)] for end in (math.floor, math.ceil))
        return low + (high - low) * (doublings % 1)
