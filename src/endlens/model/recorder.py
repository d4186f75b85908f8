"""What to read from each sequence, and the tensors that the readings are written into."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from endlens.errors import ModelError
from endlens.model.runner import Feed, Patches, Runner, Taps, Watch
from endlens.model.tokens import Ids


@dataclass(frozen=True, eq=False)
class Wanted:
    """A sequence, read from token `start` to its end, into rows from `row` on."""

    ids: Ids
    start: int
    row: int

    def between(self, first: int, stop: int) -> tuple[Ids, Ids]:
        """The wanted positions in [first, stop), and their rows."""
        positions = np.arange(max(first, self.start), min(stop, len(self.ids)))
        return positions, positions - self.start + self.row


class Recorder:
    def __init__(
        self,
        runner: Runner,
        sequences: Sequence[Ids],
        starts: Sequence[int],
        taps: Taps,
        patches: Patches | None = None,
    ) -> None:
        self.runner, self.taps, self._patches = runner, taps, patches
        rows = np.cumsum([0, *(len(ids) - at for ids, at in zip(sequences, starts, strict=True))])
        self.wanted = [
            Wanted(ids, start, int(row))
            for ids, start, row in zip(sequences, starts, rows, strict=False)
        ]
        shape = (int(rows[-1]), len(taps.layers), runner.anatomy.width)
        self.states = torch.empty(shape, dtype=runner.dtype)
        self.mid = torch.empty(shape[0], len(taps.blocks), shape[2], dtype=runner.dtype)
        self.packed: dict[Tensor, Tensor] = {}

    def run(self, feed: Feed, rows: Ids, watch: Watch | None = None) -> Tensor:
        """Store each pick in its row, unless that is negative. Returns their deepest states."""
        kept = np.flatnonzero(rows >= 0)
        taps = self.taps if len(kept) else Taps(self.taps.layers[-1:])
        patches = self._patches and self._patches.take(rows)
        sites = self.runner.run(feed, taps, patches, watch, self.packed)
        if not sites.isfinite().all():
            raise ModelError(
                f"The model's states are not finite in {self.runner.dtype}. "
                "Load it in bfloat16 or float32, and check its weights."
            )
        layers = len(taps.layers)
        if len(kept):
            stored = (sites if len(kept) == len(rows) else sites[kept]).cpu()
            if stored.dtype != self.states.dtype:  # some models keep their stream in float32
                self.states, self.mid = self.states.to(stored.dtype), self.mid.to(stored.dtype)
            self.states[rows[kept]], self.mid[rows[kept]] = stored[:, :layers], stored[:, layers:]
        return sites[:, layers - 1]
