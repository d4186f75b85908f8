"""AUCs, intervals and splits. Every interval covers 95%."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from endlens.errors import InputError

Array = NDArray[Any]

RESAMPLES = 1000
FEWEST_TO_RESAMPLE = 5
_TAILS = (0.025, 0.975)


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, draws: Array) -> Self:
        """From one value for each row of `resampling_weights`."""
        low, high = np.nanquantile(draws, _TAILS)
        return cls(float(draws[0]), float(low), float(high))

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


@dataclass(frozen=True)
class Band:
    low: list[float]
    high: list[float]

    @classmethod
    def of(cls, draws: Array) -> Self:
        """From [layer, draw]."""
        return cls(*np.nanquantile(draws, _TAILS, axis=1).tolist())

    @classmethod
    def of_aucs(cls, draws: Array, groups: int) -> Self:
        """A bootstrap can't draw a mistake that the data lack, so a perfect AUC would seem sure.
        One group in so many may yet be ranked wrongly."""
        low, high = np.nanquantile(draws, _TAILS, axis=1)
        return cls(low.clip(max=1 - 2 / groups).tolist(), high.clip(min=2 / groups).tolist())

    @classmethod
    def of_one_more(cls, samples: Array) -> Self:
        """Where a new sample would lie, from a few: [layer, sample] AUCs."""
        from scipy.special import stdtrit

        count, mean = np.isfinite(samples).sum(axis=1), np.nanmean(samples, axis=1)
        spread = np.nanstd(samples, axis=1, ddof=1) * np.sqrt(1 + 1 / count)
        return cls(*((mean + stdtrit(count - 1, q) * spread).clip(0, 1).tolist() for q in _TAILS))


@dataclass(frozen=True)
class LayerEstimate:
    """A layer, or a difference of layers. None is never, or for a difference, unknown."""

    value: int | None
    low: int | None
    high: int | None

    @classmethod
    def of(cls, draws: Array, never: int) -> Self:
        ends = np.nanquantile(draws, _TAILS, method="nearest")
        return cls(*(None if layer == never else int(layer) for layer in (draws[0], *ends)))

    @classmethod
    def between(cls, earlier: Array, later: Array, never: int) -> Self:
        """How many layers `later` comes after `earlier`.

        In the interval, never counts as L + 1. If both are never, it might be anything.
        """
        neither = (earlier == never) & (later == never)
        if neither[0]:
            return cls(None, None, None)
        low, high = (
            np.quantile(np.where(neither, bound, later - earlier), tail, method="nearest")
            for bound, tail in zip((-never, never), _TAILS, strict=True)
        )
        known = never not in (earlier[0], later[0])
        return cls(int(later[0] - earlier[0]) if known else None, int(low), int(high))

    def __str__(self) -> str:
        if self.low is None:
            return "never"
        value, low, high = ("never" if x is None else x for x in (self.value, self.low, self.high))
        return f"{value} [{low}, {high}]"


def codes(values: Iterable[Hashable]) -> Array:
    """Equal values get equal integers, counted from 0."""
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(value, len(seen)) for value in values])


def linked(*groupings: Sequence[Hashable]) -> Array:
    """Codes for the groups that form when rows that share a group in any grouping are joined."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    rows = np.arange(len(groupings[0]))
    firsts = [np.unique(each, return_index=True)[1][each] for each in map(codes, groupings)]
    ends = np.tile(rows, len(firsts)), np.concatenate(firsts)
    links = coo_array((np.ones(len(ends[0])), ends), shape=(len(rows), len(rows)))
    return codes(connected_components(links, directed=False)[1].tolist())


def shuffled(labels: Array, groups: Array, count: int, seed: int) -> Array:
    """[shuffle, row]. Labels move a group at a time, so those alike within one stay so."""
    random = np.random.default_rng(seed)

    _, firsts, group = np.unique(groups, return_index=True, return_inverse=True)
    if np.array_equal(labels[firsts][group], labels):
        return np.array([random.permutation(labels[firsts])[group] for _ in range(count)])

    def by_group() -> Array:
        return np.lexsort((random.random(len(groups)), random.permutation(len(groups))[groups]))

    return np.array([labels[by_group()][np.argsort(by_group())] for _ in range(count)])


def resampling_weights(groups: Iterable[Hashable], seed: int) -> Array:
    """[draw, row]: how often a bootstrap over groups drew each row. Draw 0 is the data itself."""
    group = codes(groups)
    count = int(group.max()) + 1
    drawn = np.random.default_rng(seed).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    return np.vstack([np.ones(count), drawn]).astype(np.float32)[:, group]


def auc(
    scores: ArrayLike, labels: Array, strata: Array | None = None, weights: Array | None = None
) -> Array:
    """[..., draw] from scores [..., row]: the share of same-stratum pairs ranked rightly.

    Ties count half. A draw with no pair gives NaN.
    """
    scores = np.asarray(scores)
    flat = scores.reshape(-1, len(labels))
    weights = np.ones((1, len(labels))) if weights is None else weights
    strata = np.zeros(len(labels)) if strata is None else strata
    right, pairs = np.zeros((len(flat), len(weights))), np.zeros(len(weights))
    for stratum in np.unique(strata):
        positive, negative = (np.flatnonzero((strata == stratum) & y) for y in (labels, ~labels))
        above, below = weights.T[positive], weights.T[negative]
        pairs += above.sum(axis=0, dtype=float) * below.sum(axis=0, dtype=float)
        for row, tally in zip(flat, right, strict=True):
            order = np.argsort(row[negative])
            passed = np.vstack([np.zeros(len(weights)), below[order].cumsum(axis=0)])
            for side in ("left", "right"):
                rank = np.searchsorted(row[negative][order], row[positive], side)
                tally += (passed[rank] * above).sum(axis=0) / 2
    return (right / np.where(pairs > 0, pairs, np.nan)).reshape(*scores.shape[:-1], -1)


def held_out_auc(scores: Array, members: Array, fold: Array, weights: Array, taught: bool) -> Array:
    """[contrast, ..., draw] from scores [contrast, ..., row] and members [contrast, row].

    A bootstrap holds the scores fixed. But where they were `taught` by the other folds' labels,
    each prompt has also moved the others' scores, which doubles the variance at chance and adds
    nothing at 1. The draws are spread by that much, on the arcsine scale, where an AUC's variance
    hardly depends on its size.
    """
    draws = np.stack([auc(*each, fold, weights) for each in zip(scores, members, strict=True)])
    value = draws[..., :1].clip(1e-9, 1 - 1e-9)
    room = 4 * value * (1 - value)
    angle = np.arcsin(np.sqrt(value)) + np.sqrt((1 + room * taught) / room) * (draws - value)
    return np.where(draws == draws[..., :1], draws, np.sin(angle.clip(0, np.pi / 2)) ** 2)


def mean_difference(first: Array, second: Array, layers: slice = slice(None)) -> Estimate:
    """One curve minus another, averaged over layers. Both are [layer, draw], of the same draws."""
    return Estimate.of((first - second)[layers].mean(axis=0))


def first_staying(curves: Array, level: float) -> Array:
    """For [layer, draw], the first layer from which a curve stays at the level. L + 1 if never."""
    return len(curves) - np.logical_and.accumulate(curves[::-1] >= level).sum(axis=0)  # type: ignore[no-any-return]


def first_reaching(curves: Array, level: float) -> Array:
    """For [layer, draw], the first layer at the level. L + 1 if never."""
    return np.logical_and.accumulate(~(curves >= level)).sum(axis=0)  # type: ignore[no-any-return]


def rate(hits: float, count: float) -> Estimate:
    """A proportion with its Clopper-Pearson interval."""
    from scipy.special import betaincinv

    low = betaincinv(hits, count - hits + 1, _TAILS[0]) if hits else 0
    high = betaincinv(hits + 1, count - hits, _TAILS[1]) if hits < count else 1
    return Estimate(float(hits / count), float(low), float(high))


def grouped_rate(hits: Array, groups: Array) -> Estimate:
    """The same for rows in groups, which count as so many independent ones as would vary alike."""
    from scipy.special import ndtri, stdtrit

    share = float(hits.mean())
    excess = np.bincount(codes(groups.tolist()), hits - share)
    count = float(len(excess))
    if 0 < share < 1 and count > 1:
        # Few groups tell little of their own variance, so it is taken as larger.
        doubt = count / (count - 1) * (stdtrit(count - 1, _TAILS[1]) / ndtri(_TAILS[1])) ** 2
        variance = max(doubt * np.square(excess).sum() / len(hits) ** 2, 1e-12)
        count = float(np.clip(share * (1 - share) / variance, count, len(hits)))
    return replace(rate(share * count, count), value=share)


def folds(labels: Array, groups: Sequence[Hashable], count: int, seed: int) -> Array:
    """Each row's fold. A group stays in one fold, and the classes are spread evenly."""
    from sklearn.model_selection import StratifiedGroupKFold

    if len(classes := np.unique(labels)) < 2:
        raise InputError(f"All {len(labels)} labels are alike. A decision needs both outcomes.")
    group = codes(groups)
    fewest = min(len(set(group[labels == each])) for each in classes)
    if fewest < count:
        raise InputError(
            f"Only {fewest} distinct prompts have the rarer outcome, and {count}-fold "
            f"cross-validation needs at least {count}. Give more prompts."
        )
    fold = np.empty(len(labels), dtype=int)
    splitter = StratifiedGroupKFold(count, shuffle=True, random_state=seed)
    for number, (_, test) in enumerate(splitter.split(labels, labels, group)):
        fold[test] = number
    return fold


def conformal_count(fpr: float) -> int:
    """The fewest calibration scores that can promise this false-alarm rate."""
    return math.ceil(1 / fpr - 1e-9) - 1


def conformal_threshold(scores: ArrayLike, fpr: float) -> tuple[float, Estimate]:
    """The score that a new one like these exceeds with probability at most `fpr`.

    It is the k-th highest of n, where k = floor(fpr (n + 1)). The rate that this one threshold
    gives follows Beta(k, n + 1 - k), whose mean and interval come with it.
    """
    from scipy.special import betaincinv

    ordered = np.sort(np.asarray(scores, dtype=float))
    count = len(ordered)
    k = math.floor(fpr * (count + 1) + 1e-9)
    if k < 1:
        raise InputError(
            f"A false-alarm rate of {fpr:g} needs at least {conformal_count(fpr):,} calibration "
            f"prompts, and there are {count:,}. Give more, or ask for a higher rate."
        )
    low, high = betaincinv(k, count + 1 - k, _TAILS)
    return float(ordered[-k]), Estimate(k / (count + 1), float(low), float(high))
