"""A pass is made of segments: runs of tokens that each go on from a known prefix."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from endlens.batching import Ids
from endlens.model.running.prefixes import Node
from endlens.model.running.requests import Patch

T = TypeVar("T")


@dataclass(eq=False)
class Segment:
    node: Node
    start: int
    stop: int
    earlier: "Segment | None"
    """The one that it goes on from, if that is in the same step."""
    keeps_state: bool
    """Whether anything will go on from it."""
    is_read: bool = True
    needs_logits: bool = False
    patch: Patch | None = None
    state: Any = None
    """Set by the lane."""

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def ids(self) -> Ids:
        return self.node.ids[self.start : self.stop]

    @property
    def first_read(self) -> int:
        """Counted from its start. Its length, if none of it is read."""
        first = max(self.node.first_read - self.start, 0)
        return min(first, len(self)) if self.is_read else len(self)

    @cached_property
    def slots(self) -> Ids:
        """Of every token up to its last, in order."""
        above = [node.slots for node in self.node.path()[:-1]]
        return np.concatenate([*above, self.node.slots[: self.stop]])

    @property
    def positions(self) -> Ids:
        return np.arange(len(self.slots) - len(self), len(self.slots))

    @property
    def skip(self) -> int:
        """How many of the first blocks need not run."""
        return self.patch.skip if self.patch else 0

    @cached_property
    def wave(self) -> int:
        """How many segments of the step must run before it."""
        return 0 if self.earlier is None else self.earlier.wave + 1

    @property
    def state_before(self) -> Any:
        if self.earlier is not None:
            return self.earlier.state
        return (self.node if self.start else self.node.parent).state  # type: ignore[union-attr]


def padded_batches(
    items: Iterable[T],
    shape: Callable[[T], tuple[int, int]],
    cost: Callable[[int, int], float],
    waste: float,
    most: float,
) -> Iterator[list[T]]:
    """Items of like shape. Padding a batch costs at most `waste`, and the batch at most `most`."""
    batch: list[T] = []
    used, widest = 0.0, 0
    for item in sorted(items, key=shape):
        length, width = shape(item)
        own = cost(length, width)
        padded = (len(batch) + 1) * cost(length, max(width, widest))
        if batch and (padded - used - own > waste or padded > most):
            yield batch
            batch, used, widest = [], 0, 0
        batch.append(item)
        used, widest = used + own, max(width, widest)
    if batch:
        yield batch


def padded_rows(rows: list[Ids]) -> Ids:
    """Each filled up on the right with its last value."""
    table = np.empty((len(rows), max(map(len, rows))), dtype=np.int64)
    for into, row in zip(table, rows, strict=True):
        into[: len(row)], into[len(row) :] = row, row[-1]
    return table
