"""A rule that ends a reply once its answer is settled, and what it saves on other prompts.

A probe learns whether the answer that the model would give now is its final one. Each calibration
reply has a highest score at which stopping would change its answer, and the threshold is the
conformal quantile of those. So a new reply like them changes with at most the stated probability.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from endlens import stats
from endlens.analysis.classes import FOLDS
from endlens.analysis.positions import Replies, ladder
from endlens.analysis.probes import fit_probe
from endlens.errors import InputError
from endlens.results.held_out import Packed
from endlens.results.reply import EarlyStop, StopRule
from endlens.stats import Array, Estimate

DEPTH_SHARE = 0.75
_CALIBRATION_FOLDS = 2
_LOWEST = -1e9  # JSON has no infinity


@dataclass(frozen=True)
class Trial:
    """A rule, and prompts that played no part in it."""

    rule: StopRule
    prompts: list[int]


@dataclass(frozen=True)
class _Outcomes:
    """[checkpoint, prompt]: what stopping there would do. The last checkpoint is the end."""

    is_open: Array
    differs: Array
    cost: Array


def early_stop(
    replies: Replies,
    finals: Sequence[int | None],
    groups: Sequence[int],
    answers: Sequence[str],
    cue: str,
    rate: float,
    seed: int,
) -> tuple[EarlyStop, Trial]:
    """`finals` has each full reply's answer, as a place in `answers`."""
    prompts = [prompt for prompt, final in enumerate(finals) if final is not None]
    codes = stats.codes(groups[prompt] for prompt in prompts).astype(int)
    random = np.random.default_rng(seed)
    fold = random.permutation(codes.max(initial=0) + 1)[codes] % FOLDS
    # The replies of a group are not independent, so one of each calibrates.
    order, stands_for_group = random.permutation(len(codes)), np.zeros(len(codes), dtype=bool)
    stands_for_group[order[np.unique(codes[order], return_index=True)[1]]] = True
    _require_enough(fold[stands_for_group], rate)
    tokens = replies.tokens_before(prompts, "start")
    # A reply's last token is scored too: the next one, which ends the turn, is not yet known.
    rungs = np.array(ladder(replies.limit))[:, None]
    rows, is_open = replies.rows(prompts, tokens), (rungs == tokens) & (rungs < replies.limit)
    added = np.concatenate([each.added for each in replies.kept])[rows]
    differs = replies.chances[rows].argmax(axis=-1) != [finals[prompt] for prompt in prompts]
    outcomes = _Outcomes(is_open, differs & is_open, tokens + added * is_open)
    layer = round(DEPTH_SHARE * replies.trace.model.depth)
    states = replies.trace.at(layer)[rows]
    blank = StopRule(
        layer,
        Packed.of(np.zeros(0)),
        0,
        ladder(replies.limit)[:-1],
        replies.limit,
        list(answers),
        cue,
        replies.trace.chat,
        replies.temperature,
    )

    def rule_from(fitting: Array, calibrating: Array) -> tuple[StopRule, Array]:
        """Also where it stops each reply."""
        if not (taught := is_open & fitting).any():
            raise InputError("The replies are empty, so there is nothing to stop.")
        probe = fit_probe(states[taught], ~differs[taught][None])[0].float()
        scores = np.where(is_open, score(probe, states).numpy(), -np.inf)
        risks = np.where(outcomes.differs, scores, _LOWEST).max(axis=0)
        threshold, _ = stats.conformal_threshold(risks[calibrating & stands_for_group], rate)
        stops = ((scores > threshold) | ~is_open).argmax(axis=0)
        return replace(blank, probe=Packed.of(probe.numpy()), threshold=threshold), stops

    stops, trials = np.zeros(len(prompts), dtype=int), []
    for number in range(FOLDS):
        turn = (fold - number) % FOLDS
        rule, where = rule_from(
            turn > _CALIBRATION_FOLDS, (turn > 0) & (turn <= _CALIBRATION_FOLDS)
        )
        stops[turn == 0] = where[turn == 0]
        trials.append(Trial(rule, np.array(prompts)[turn == 0].tolist()))
    rule, _ = rule_from(fold >= _CALIBRATION_FOLDS, fold < _CALIBRATION_FOLDS)
    return _measured(outcomes, stops, codes, rule, rate, seed), trials[0]


def score(probe: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
    return (states.double() @ probe[:-1].double() + probe[-1]).float()


def _require_enough(fold: Array, rate: float) -> None:
    sizes, needed = np.bincount(fold, minlength=FOLDS), stats.conformal_count(rate)
    if not sizes.all() or (sizes + np.roll(sizes, 1)).min() < needed:
        raise InputError(
            f"A rate of {rate:g} needs about {FOLDS * -(-needed // _CALIBRATION_FOLDS):,} replies "
            f"with an answer, each of another prompt and group, and there are {len(fold):,}."
        )


def _measured(
    outcomes: _Outcomes, stops: Array, groups: Array, rule: StopRule, rate: float, seed: int
) -> EarlyStop:
    each, weights = np.arange(len(stops)), stats.resampling_weights(groups, seed).astype(float)
    shares = weights / weights.sum(axis=1, keepdims=True)
    differs, cost, full = (
        outcomes.differs[stops, each],
        outcomes.cost[stops, each],
        outcomes.cost[-1],
    )
    # A cut between two checkpoints is the earlier one for some replies, and the later for the rest.
    costs = np.maximum.accumulate(outcomes.cost.mean(axis=1))
    place = float(np.interp(cost.mean(), costs, np.arange(len(costs))))
    place = place if cost.mean() < full.mean() else len(costs) - 1  # no cut costs no more
    mixture = (1 - abs(np.arange(len(costs)) - place)).clip(0)
    cut = mixture @ outcomes.differs
    return EarlyStop(
        rate=rate,
        prompts=len(stops),
        differs=stats.grouped_rate(differs, groups),
        full_tokens=float(full.mean()),
        stopped_tokens=float(cost.mean()),
        saved=Estimate.of(1 - (shares @ cost) / (shares @ full).clip(1e-9)),
        cut_at=float(mixture @ ladder(rule.limit)),
        cut_differs=Estimate.of(shares @ cut),
        advantage=Estimate.of(shares @ (cut - differs)),
        rule=rule,
    )
