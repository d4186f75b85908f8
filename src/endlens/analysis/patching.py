"""The causal check: does a last-token state carry the decision into another prompt?

A patch puts a donor's state into a recipient of another class, at one layer. It flips if the
log-odds between their two classes end on the donor's side of the cut, which lies halfway between
those classes' medians in the training folds.

This only measures. Nothing is generated from a patched state.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, combinations, islice, zip_longest

import numpy as np
from torch import Tensor

from endlens import stats
from endlens.analysis.classes import Split
from endlens.analysis.readout import Readout
from endlens.model import Model
from endlens.stats import Array
from endlens.trace import Trace

Patcher = Callable[[Trace, Sequence[int]], Tensor]

MAX_PAIRS = 40


@dataclass(frozen=True)
class _Pair:
    rows: tuple[int, int]
    """That of the later class first."""
    cut: float


@dataclass(frozen=True)
class Flips:
    flipped: Array
    """[layer, patch]. Patches 2i and 2i + 1 are a pair, each giving its state to the other."""
    donors: Array
    """Each patch's donor's class."""
    rates: Array
    """[layer, draw], from a bootstrap of the pairs."""

    def from_class(self, place: int) -> list[float] | None:
        mine = self.donors == place
        return self.flipped[:, mine].mean(axis=1).tolist() if mine.any() else None


def patch_flips(
    model: Model,
    trace: Trace,
    split: Split,
    readouts: Sequence[Readout],
    seed: int,
    patcher: Patcher,
) -> Flips | None:
    """Only prompts on their own side of the cut take part, so at h_L every patch flips."""
    random, endpoints = np.random.default_rng(seed), trace.endpoints[split.rows]
    pairs: list[_Pair] = []
    for number, readout in enumerate(readouts):
        found = _pairs(readout.logits(model, endpoints), split, number, random)
        pairs += islice(found, MAX_PAIRS // len(readouts))
    if not pairs:
        return None
    rows = np.ravel([pair.rows for pair in pairs])
    donors = np.arange(len(rows)) ^ 1
    patched = patcher(trace.select([split.rows[row] for row in rows]), donors.tolist())
    flips = np.zeros((model.depth + 1, len(rows)), dtype=bool)
    for index, row in enumerate(rows):
        pair, logits = pairs[index // 2], readouts[split.fold[row]].logits(model, patched[index])
        later, earlier = logits[split.labels[list(pair.rows)]]
        flips[:, index] = (later - earlier > pair.cut) != (row == pair.rows[0])
    weights = stats.resampling_weights(np.arange(len(rows)) // 2, seed).astype(float)
    return Flips(flips, split.labels[rows[donors]], flips @ weights.T / weights.sum(axis=1))


def _pairs(logits: Array, split: Split, fold: int, random: np.random.Generator) -> Iterator[_Pair]:
    """A fold's pairs, from each two classes in turn, with no prompt in two."""
    test, by_classes = split.fold == fold, []
    for earlier, later in combinations(range(len(logits)), 2):
        odds, classes = (
            logits[later] - logits[earlier],
            [split.labels == y for y in (later, earlier)],
        )
        cut = float(np.mean([np.median(odds[~test & each]) for each in classes]))
        agreeing = test & ((odds > cut) == classes[0])
        sides = [random.permutation(np.flatnonzero(agreeing & each)) for each in classes]
        by_classes.append([_Pair(rows, cut) for rows in zip(*sides, strict=False)])
    if len(by_classes) > 1:
        random.shuffle(by_classes)
    used: set[int] = set()
    for pair in filter(None, chain(*zip_longest(*by_classes))):
        if used.isdisjoint(pair.rows):
            used.update(pair.rows)
            yield pair
