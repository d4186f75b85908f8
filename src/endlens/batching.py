"""Ordering and grouping token sequences."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]


def shared_length(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def prefix_order(sequences: Sequence[Ids]) -> list[int]:
    """Indices in an order that puts sequences with a common prefix side by side."""
    return sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes())


def batches_by_size(order: Sequence[int], sizes: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Runs of `order` whose sizes stay within the budget. One larger item is a run of its own."""
    batch: list[int] = []
    used = 0
    for index in order:
        if batch and used + sizes[index] > budget:
            yield batch
            batch, used = [], 0
        batch.append(index)
        used += sizes[index]
    if batch:
        yield batch
