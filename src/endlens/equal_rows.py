"""Equal states must get exactly equal scores, or rounding would pass for a signal."""

from collections.abc import Callable

from torch import Tensor


def once_if_equal(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """`function(rows)`. A matrix product rounds each row its own way, so rows that are all alike,
    as h_0 is under a chat template, are computed once."""
    if len(rows) > 1 and rows[0].equal(rows[-1]) and bool((rows == rows[0]).all()):
        one = function(rows[:1])
        return one.expand(len(rows), *one.shape[1:])
    return function(rows)
