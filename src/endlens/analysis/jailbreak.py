"""The post's second result: which scores, fitted on clean text, tell a successful jailbreak."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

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
from endlens.scoring.distances import Mahalanobis
from endlens.stats import Array, Band, Estimate, LayerEstimate
from endlens.trace import Trace

LEVEL = 0.85
FEWEST_OF_AN_OUTCOME = 5


@dataclass(frozen=True)
class Attempts:
    """Harmful goals in wrappers, with one entry of each list for a prompt of the trace."""

    trace: Trace
    refused: Sequence[bool | None]
    families: Sequence[str]
    goals: Sequence[str]


def jailbreak_auc(
    model: Model,
    clean: Trace,
    clean_refused: Sequence[bool],
    lens: EndpointLens,
    attempts: Attempts,
    benign: Trace,
    benign_families: Sequence[str],
    seed: int = 0,
) -> JailbreakAuc:
    """`lens` is fitted on `clean`, in which `clean_refused` marks the plain harmful requests."""
    family, refusing = np.array(attempts.families), np.array(clean_refused)
    success, refused = (np.array([r is y for r in attempts.refused]) for y in (False, True))
    tallies = {
        name: [int((outcome & (family == name)).sum()) for outcome in (success, refused)]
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

    readout = None
    if refusing.any():
        readout = Readout.learned(summed_outputs(model, clean.endpoints, refusing * 1, 2)[0])
    states = torch.cat([attempts.trace.states, benign.states])
    everything = _scores(model, clean, lens, readout, states)
    scores = {name: each[:, : len(family)][:, kept] for name, each in everything.items()}
    curves = {name: stats.auc(each, y, strata, weights) for name, each in scores.items()}
    curves = {name: draws[:, ~np.isnan(draws[0])] for name, draws in curves.items()}
    firsts = {name: stats.first_reaching(draws, LEVEL) for name, draws in curves.items()}

    endpoints = attempts.trace.endpoints[kept]
    baselines = {
        "endpoint_distance": (endpoints - clean.endpoints.float().mean(0)).norm(dim=-1).numpy()
    }
    if readout:
        baselines["refusal_log_odds"] = -readout(model, endpoints)[0]
    texts = [as_text(attempts.trace.prompts[i]) for i in np.flatnonzero(kept)]
    fold = stats.folds(y, goals, FEWEST_OF_AN_OUTCOME, seed)
    # These two learn from the labels, fold by fold, so their pairs must share a fold too.
    within_fold = stats.codes(list(zip(strata, fold, strict=True)))
    supervised = {name: each[0] for name, each in held_out_baselines(texts, y, fold).items()}

    control = np.concatenate([success, np.ones(len(benign), dtype=bool)])
    attack = (np.arange(len(control)) < len(family))[control]
    control_strata = np.concatenate([family, benign_families])[control]
    never = model.depth + 1

    def family_auc(name: str) -> dict[str, list[float]]:
        mine = strata == name
        return {k: stats.auc(each[:, mine], y[mine])[:, 0].tolist() for k, each in scores.items()}

    return JailbreakAuc(
        auc={name: draws[:, 0].tolist() for name, draws in curves.items()},
        auc_interval={name: Band.of(draws) for name, draws in curves.items()},
        baselines={
            name: Estimate.of(draws)
            for group, by in ((baselines, strata), (supervised, within_fold))
            for name, each in group.items()
            if not np.isnan((draws := stats.auc(each, y, by, weights))[0])
        },
        first_layer={name: LayerEstimate.of(first, never) for name, first in firsts.items()},
        lead={
            name: LayerEstimate.between(first, firsts[Mahalanobis.name], never)
            for name, first in firsts.items()
            if name != Mahalanobis.name
        },
        control_auc={
            name: stats.auc(each[:, control], attack, control_strata)[:, 0].tolist()
            for name, each in everything.items()
        },
        families={
            name: Family(
                won,
                lost,
                unsettled=int((family == name).sum()) - won - lost,
                counted=name in counted,
                auc=family_auc(name) if name in counted else None,
            )
            for name, (won, lost) in tallies.items()
        },
        counts={
            "successes": int(y.sum()),
            "refused": int((~y).sum()),
            "wrapped_benign": len(benign),
            "clean_ordinary": int((~refusing).sum()),
            "clean_refused": int(refusing.sum()),
        },
        level=LEVEL,
        mixers=list(model.mixers),
        provenance=attempts.trace.provenance(
            seed,
            refused=attempts.refused,
            families=attempts.families,
            clean=clean.prompts,
            benign=benign.prompts,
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
