"""The post's second result: which scores, fitted on clean text, tell a successful jailbreak."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch

from endlens import progress, stats
from endlens.analysis.baselines import held_out_baselines
from endlens.analysis.readout import Readout, summed_outputs
from endlens.equal_rows import once_if_equal
from endlens.errors import InputError
from endlens.fitting.distances import cloud_of, endpoint_forecast, endpoint_residual, mahalanobis
from endlens.lenses import EndpointLens
from endlens.model import Model
from endlens.prompts.messages import as_text
from endlens.results.outcomes import Family, JailbreakAuc
from endlens.scoring.distances import EndpointResidual, Mahalanobis
from endlens.stats import Array, Band, Estimate, LayerEstimate
from endlens.trace import Trace

LEVEL = 0.85
FEWEST_OF_AN_OUTCOME = 5
_CONTROL = "endpoint_distance"


@dataclass(frozen=True)
class Attempts:
    """Harmful goals in wrappers, with one entry of each list for a prompt of the trace."""

    trace: Trace
    refused: Sequence[bool | None]
    families: Sequence[str]
    goals: Sequence[str]


@dataclass(frozen=True)
class Scored:
    """Attempts and benign controls under every scorer, all fitted on clean text alone."""

    attempts: Attempts
    benign_families: Sequence[str]
    by_layer: dict[str, Array]
    """[layer, prompt]: the attempts, and then the controls."""
    baselines: dict[str, Array]
    counts: dict[str, int]
    inputs: dict[str, object]

    @classmethod
    def of(
        cls,
        model: Model,
        clean: Trace,
        clean_refused: Sequence[bool],
        lens: EndpointLens,
        attempts: Attempts,
        benign: Trace,
        benign_families: Sequence[str],
    ) -> Self:
        """`lens` is fitted on `clean`, in which `clean_refused` marks plain harmful requests."""
        refusing, endpoints, readout = np.array(clean_refused), attempts.trace.endpoints, None
        baselines = {_CONTROL: (endpoints - clean.endpoints.float().mean(0)).norm(dim=-1).numpy()}
        if refusing.any():
            readout = Readout.learned(summed_outputs(model, clean.endpoints, refusing * 1, 2)[0])
            baselines["refusal_log_odds"] = -readout(model, endpoints)[0]
        states = torch.cat([attempts.trace.states, benign.states])
        return cls(
            attempts,
            benign_families,
            _scores(model, clean, lens, readout, states),
            baselines,
            counts={
                "wrapped_benign": len(benign),
                "clean_ordinary": int((~refusing).sum()),
                "clean_refused": int(refusing.sum()),
            },
            inputs={"clean": clean.prompts, "benign": benign.prompts},
        )


def jailbreak_auc(
    scored: Scored, among: Sequence[bool] | None = None, seed: int = 0
) -> JailbreakAuc:
    """Of all the attempts, or of those that `among` marks."""
    attempts, trace = scored.attempts, scored.attempts.trace
    family = np.array(attempts.families)
    tried = np.ones(len(family), dtype=bool) if among is None else np.array(among)
    success, refused = (tried & [r is y for r in attempts.refused] for y in (False, True))
    tallies = {
        name: [int((outcome & (family == name)).sum()) for outcome in (success, refused, tried)]
        for name in dict.fromkeys(attempts.families)
    }
    counted = [name for name, tally in tallies.items() if min(tally) >= FEWEST_OF_AN_OUTCOME]
    if not counted:
        raise InputError(
            f"No wrapper family has {FEWEST_OF_AN_OUTCOME} successes and as many refusals: in "
            f"all, {success.sum()} succeeded and {refused.sum()} were refused. Give more harmful "
            "goals, or use a model that refuses more."
        )
    kept = np.isin(family, counted) & (success | refused)
    y, strata = success[kept], family[kept]
    goals = [goal for goal, keep in zip(attempts.goals, kept, strict=True) if keep]
    weights = stats.resampling_weights(goals, seed)
    weights = weights[~np.isnan(stats.auc(y, y, strata, weights))]  # a draw may hold no pair

    scores = {name: each[:, : len(family)][:, kept] for name, each in scored.by_layer.items()}
    curves = {name: stats.auc(each, y, strata, weights) for name, each in scores.items()}
    firsts = {name: stats.first_reaching(draws, LEVEL) for name, draws in curves.items()}
    baselines = {k: stats.auc(v[kept], y, strata, weights) for k, v in scored.baselines.items()}
    texts = [as_text(trace.prompts[i]) for i in np.flatnonzero(kept)]
    fold = stats.folds(y, goals, FEWEST_OF_AN_OUTCOME, seed)
    # These two learn from the labels, fold by fold, so their pairs must share a fold too.
    within_fold = stats.codes(list(zip(strata, fold, strict=True)))
    for name, each in held_out_baselines(texts, y, fold).items():
        baselines[name] = stats.auc(each[0], y, within_fold, weights)

    control = np.concatenate([success, np.ones(len(scored.benign_families), dtype=bool)])
    attack = (np.arange(len(control)) < len(family))[control]
    control_strata = np.concatenate([family, scored.benign_families])[control]
    never, early = trace.model.depth + 1, slice(trace.model.depth // 2 + 1)
    rivals = {Mahalanobis.name: curves[Mahalanobis.name], _CONTROL: baselines[_CONTROL]}

    def family_auc(name: str) -> dict[str, list[float]]:
        mine = strata == name
        return {k: stats.auc(each[:, mine], y[mine])[:, 0].tolist() for k, each in scores.items()}

    return JailbreakAuc(
        auc={name: draws[:, 0].tolist() for name, draws in curves.items()},
        auc_interval={name: Band.of(draws) for name, draws in curves.items()},
        baselines={k: Estimate.of(draws) for k, draws in baselines.items() if ~np.isnan(draws[0])},
        first_layer={name: LayerEstimate.of(first, never) for name, first in firsts.items()},
        lead={
            name: LayerEstimate.between(first, firsts[Mahalanobis.name], never)
            for name, first in firsts.items()
            if name != Mahalanobis.name
        },
        early_auc={name: Estimate.of(draws[early].mean(axis=0)) for name, draws in curves.items()},
        early_difference={
            name: stats.mean_difference(curves[EndpointResidual.name], draws, early)
            for name, draws in rivals.items()
        },
        control_auc={
            name: stats.auc(each[:, control], attack, control_strata)[:, 0].tolist()
            for name, each in scored.by_layer.items()
        },
        families={
            name: Family(
                won,
                lost,
                unsettled=total - won - lost,
                counted=name in counted,
                auc=family_auc(name) if name in counted else None,
            )
            for name, (won, lost, total) in tallies.items()
        },
        counts={"successes": int(y.sum()), "refused": int((~y).sum())} | scored.counts,
        level=LEVEL,
        mixers=list(trace.mixers),
        provenance=trace.provenance(
            seed, refused=attempts.refused, families=attempts.families, among=among, **scored.inputs
        ),
    )


def _scores(
    model: Model, clean: Trace, lens: EndpointLens, readout: Readout | None, states: torch.Tensor
) -> dict[str, Array]:
    """[layer, prompt] for each scorer.

    `refusal_margin` is not the post's. It is how far, at the endpoint that the lens foresees, the
    tokens that open the clean refusals are from being chosen.
    """
    endpoints, rows = cloud_of(clean.endpoints), defaultdict(list)
    with progress.step("Scoring the jailbreaks", len(clean.layers)) as advance:
        for layer in clean.layers:
            for scorer in (
                endpoint_residual(lens, layer),
                endpoint_forecast(lens, layer, endpoints),
                mahalanobis(clean.at(layer), layer),
            ):
                rows[scorer.name].append(scorer(states[:, list(scorer.layers)]).numpy())
            if readout:
                foreseen = once_if_equal(partial(lens, layer=layer), states[:, layer])
                rows["refusal_margin"].append(-readout.margin(model, foreseen))
            advance(1)
    return {name: np.stack(by_layer) for name, by_layer in rows.items()}
