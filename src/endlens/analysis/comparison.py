"""Decisions laid over one another, for models, checkpoints or prompt sets."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from endlens import stats
from endlens.errors import InputError
from endlens.results.comparison import Comparison, Difference
from endlens.results.held_out import HeldOut
from endlens.results.outcomes import DecisionGap
from endlens.results.provenance import Provenance
from endlens.stats import Array, Band, Estimate

MOST_RUNS = 12
_UNPAIRED = (
    "The intervals are not paired. The runs' groups cut across one another, so each run is "
    "resampled as if its prompts were its own. Give them the same groups."
)
_READERS = {"probe": "recoverable", "logit_lens": "readable"}


@dataclass(frozen=True)
class _Resampled:
    name: str
    run: DecisionGap
    prompts: set[str]
    curves: dict[str, Array]
    """[layer, draw]"""


def compare(runs: Mapping[str, DecisionGap], *, seed: int = 0) -> Comparison:
    """Each run against each earlier one.

    One bootstrap draws the prompts of all runs. So a prompt that two runs share has the same weight
    in both, in whatever order they hold it, and the others are drawn independently.
    """
    if not isinstance(runs, Mapping) or not all(isinstance(r, DecisionGap) for r in runs.values()):
        raise InputError("compare takes a dict from names to the results of decision_gap.")
    if not 2 <= len(runs) <= MOST_RUNS:
        raise InputError(f"A comparison takes 2 to {MOST_RUNS} runs, not {len(runs)}.")
    scored = {name: run.held_out for name, run in runs.items() if run.held_out}
    all_weights, is_joint = _joint_weights(list(scored.values()), seed)
    resampled = [
        _Resampled(
            name,
            runs[name],
            set(scored[name].digests),
            {reader: scored[name].auc(reader, weights).mean(axis=0) for reader in _READERS},
        )
        for name, weights in zip(scored, all_weights, strict=True)
    ]
    depths = np.linspace(0, 1, max(len(run.mixers) for run in runs.values()) + 1)
    notes = [f"{name}: {note}" for name, run in runs.items() for note in run.notes]
    notes += [
        f"{name}: It has no differences. It holds no scores by prompt, so run it again."
        for name in runs
        if name not in scored
    ]
    notes += [_UNPAIRED] * (not is_joint)
    first = next(filter(None, (run.provenance for run in runs.values())), None)
    return Comparison(
        notes=notes,
        runs={name: replace(run, held_out=None, probes=None) for name, run in runs.items()},
        depths=depths.tolist(),
        differences=[_difference(*pair, depths, is_joint) for pair in combinations(resampled, 2)],
        provenance=first
        and Provenance.of(first.model, seed, runs=[run.to_dict() for run in runs.values()]),
    )


def _joint_weights(runs: list[HeldOut], seed: int) -> tuple[list[Array], bool]:
    """Also whether shared prompts could be drawn together."""
    if not runs:
        return [], True
    prompts = [digest for run in runs for digest in run.digests]
    groups = [(number, group) for number, run in enumerate(runs) for group in run.groups]
    joined = stats.linked(prompts, groups)
    is_joint = len(set(joined)) >= stats.FEWEST_TO_RESAMPLE
    weights = stats.resampling_weights(joined if is_joint else groups, seed)
    return np.split(weights, np.cumsum([len(run.digests) for run in runs[:-1]]), axis=1), is_joint


def _difference(first: _Resampled, second: _Resampled, depths: Array, is_joint: bool) -> Difference:
    curves = {
        reader: _at(depths, second.curves[reader]) - _at(depths, first.curves[reader])
        for reader in _READERS
    }
    means = {
        reader: second.curves[reader].mean(axis=0) - first.curves[reader].mean(axis=0)
        for reader in _READERS
    }

    def depth(reader: str) -> Estimate | None:
        if any(each.run.layers[reader].value is None for each in (first, second)):
            return None
        earlier, later = (
            stats.first_staying(each.curves[reader], each.run.level) / len(each.run.mixers)
            for each in (first, second)
        )
        return Estimate.of(later - earlier)

    shared = len(first.prompts & second.prompts)
    return Difference(
        first=first.name,
        second=second.name,
        paired=is_joint and shared > 0,
        shared_prompts=shared,
        auc={reader: draws[:, 0].tolist() for reader, draws in curves.items()},
        auc_interval={reader: Band.of(draws) for reader, draws in curves.items()},
        mean_auc={reader: Estimate.of(draws) for reader, draws in means.items()},
        depth={name: depth(reader) for reader, name in _READERS.items()},
        mean_difference=Estimate.of(means["probe"] - means["logit_lens"]),
    )


def _at(depths: Array, curve: Array) -> Array:
    """[depth, draw], by straight lines between the layers."""
    own = np.linspace(0, 1, len(curve))
    return np.stack([np.interp(depths, own, draw) for draw in curve.T], axis=1)
