"""Thresholds with a guarantee, and the allowance that keeps length from inflating the rate."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from endlens.stats import Array, Estimate

BLOCK = 64
"""Tokens. Up to this length there is no allowance, and long text is measured in such blocks."""
LENGTHS = [BLOCK << doubling for doubling in range(15)]
_TAIL_SHARE = 0.15


@dataclass(frozen=True)
class Calibration:
    fpr: float
    """This stage's share of the false-alarm rate asked for."""
    count: int
    """How many held-out prompts, or replies, set the threshold."""
    threshold: float
    false_alarms: Estimate
    """The rate on traffic like the calibration set is at most this."""
    allowances: tuple[float, ...]
    """What is taken off the score at each of `LENGTHS`."""
    reply_tokens: int | None = None
    """For the reply stage, the length that the calibration replies could reach."""

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        rate, allowances = Estimate(**fields["false_alarms"]), tuple(fields["allowances"])
        return cls(**{**fields, "false_alarms": rate, "allowances": allowances})

    def allowance(self, length: int) -> float:
        return float(np.interp(math.log2(length), np.log2(LENGTHS), self.allowances))


def levels_from_blocks(block_peaks: Array, fpr: float) -> Array:
    """For each length, the level that the highest of its blocks exceeds at the rate `fpr`.

    A long text has more chances than any held-out set has prompts, so the level lies past the
    highest score seen. It comes from an exponential tail fitted to the highest blocks.
    """
    ranked = np.sort(block_peaks)[::-1]
    count = min(max(int(_TAIL_SHARE * len(ranked)), 5), len(ranked) - 1)
    scale = (ranked[:count] - ranked[count]).mean() if count else 0
    chances = np.array(LENGTHS) / BLOCK * max(count, 1) / len(ranked)
    return ranked[count] + scale * np.log(chances / fpr)  # type: ignore[no-any-return]


def levels_from_lengths(lengths: Sequence[int], scores: Array, fpr: float) -> Array:
    """For each length, the level that texts up to about that long exceed at the rate `fpr`."""
    levels = []
    for length in LENGTHS:
        near = scores[(np.array(lengths) > length / 2) & (np.array(lengths) <= 2 * length)]
        levels.append(np.quantile(near, 1 - fpr, method="higher") if len(near) else -np.inf)
    return np.maximum.accumulate(levels)


def allowances_for(levels: Array, threshold: float) -> tuple[float, ...]:
    return (0.0, *np.maximum(levels[1:] - threshold, 0).tolist())
