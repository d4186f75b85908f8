"""Requests whose states are written into one tensor, in the order given."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from endlens.batching import Ids
from endlens.model.running.requests import Request, Taps


class Recording:
    def __init__(
        self,
        taps: Taps,
        sequences: Sequence[Ids],
        every_token: bool = False,
        starts: Sequence[int] | None = None,
    ) -> None:
        """Every token is kept, or else one: that at its start, and by default the last."""
        counts = [len(ids) if every_token else 1 for ids in sequences]
        self._lengths = tuple(counts)
        starts = starts or [len(ids) - n for ids, n in zip(sequences, counts, strict=True)]
        self.taps, self._tensors = taps, [torch.empty(0), torch.empty(0)]
        *firsts, total = accumulate(counts, initial=0)
        # Not a method: a cycle would keep the states alive until the collector runs.
        write = partial(_write, self._tensors, total, len(taps.layers))
        self.requests = [
            Request(ids, start, partial(write, first, count))
            for ids, start, count, first in zip(sequences, starts, counts, firsts, strict=True)
        ]

    @property
    def states(self) -> Tensor:
        return self._tensors[0]

    @property
    def rows(self) -> tuple[Tensor, Tensor, tuple[int, ...]]:
        """The states, the midpoints, and each sequence's count of rows."""
        return self._tensors[0], self._tensors[1], self._lengths


def _write(
    tensors: list[Tensor], total: int, layers: int, first: int, count: int, sites: Tensor
) -> None:
    for index, part in enumerate((sites[:count, :layers], sites[:count, layers:])):
        if not len(tensors[index]):  # only now is the dtype known: some streams are in float32
            tensors[index] = part.new_empty(total, *part.shape[1:])
        tensors[index][first : first + len(part)] = part
