"""The causal check: does a last-token state carry the decision into another prompt?

This only measures. No direction is extracted, and nothing is kept that could change a model.
"""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from endlens.analysis.readout import Readout
from endlens.model import Model
from endlens.stats import Array
from endlens.trace import Trace

Patcher = Callable[[Trace, Sequence[int]], Tensor]

MAX_PAIRS = 40


def patch_flips(
    model: Model,
    trace: Trace,
    labels: Array,
    fold: Array,
    readouts: Sequence[Readout],
    seed: int,
    patcher: Patcher,
) -> tuple[Array, Array]:
    """[layer, patch] whether the read-out flipped, and each patch's pair.

    The two prompts of a pair got opposite decisions, and each gives its state to the other. Only
    prompts whose read-out agrees with their label take part, so at h_L every patch flips.
    """
    random = np.random.default_rng(seed)
    pairs, cuts = [], []
    for number, readout in enumerate(readouts):
        odds, train = readout(model, trace.endpoints), fold != number
        cuts.append((np.median(odds[train & labels]) + np.median(odds[train & ~labels])) / 2)
        agreeing = ~train & ((odds > cuts[-1]) == labels)
        sides = [random.permutation(np.flatnonzero(agreeing & y)) for y in (labels, ~labels)]
        pairs += list(zip(*sides, strict=False))[: MAX_PAIRS // len(readouts)]
    if not pairs:
        return np.empty((trace.model.depth + 1, 0), dtype=bool), np.empty(0, dtype=int)
    chosen = np.ravel(pairs)
    endpoints = patcher(trace.select(chosen.tolist()), (np.arange(len(chosen)) ^ 1).tolist())
    flips = [
        (readouts[fold[row]](model, patched) > cuts[fold[row]]) != labels[row]
        for row, patched in zip(chosen, endpoints, strict=True)
    ]
    return np.array(flips).T, np.arange(len(chosen)) // 2
