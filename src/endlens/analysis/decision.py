"""When a model makes up its mind: the recoverable, decided and readable layers, with controls."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch

from endlens import progress, stats
from endlens.analysis.baselines import held_out_baselines
from endlens.analysis.patching import Patcher, patch_flips
from endlens.analysis.probes import held_out_probe
from endlens.analysis.readout import Readout, Token
from endlens.equal_rows import once_if_equal
from endlens.errors import InputError
from endlens.lenses import EndpointLens, Lens, LogitLens, TunedLens
from endlens.lenses.corpus import Corpus
from endlens.model import Model
from endlens.prompts.messages import as_text
from endlens.prompts.refusal import is_refusal, is_settled
from endlens.results.outcomes import DecisionGap
from endlens.stats import Array, Band, Estimate, LayerEstimate
from endlens.trace import Trace

Judge = Callable[[str], bool | None]

LEVEL = 0.9
FOLDS = 5
REPLY_TOKENS = 64
_SHUFFLES = 20


def decision_gap(
    model: Model,
    trace: Trace,
    labels: Sequence[bool | None] | Judge = is_refusal,
    *,
    groups: Sequence[Hashable] | None = None,
    within: Sequence[bool] | None = None,
    readout: tuple[Sequence[Token], Sequence[Token]] | None = None,
    lenses: Sequence[Lens] | None = None,
    seed: int = 0,
    patcher: Patcher | None = None,
) -> DecisionGap:
    """Find the layers at which a binary decision can be probed, is fixed, and can be read.

    labels: one for each prompt, or a function of the model's greedy reply. None is dropped.
    groups: prompts of one goal, which stay in one fold. By default, equal prompts.
    within: a subset, such as the harmful prompts, on which a second probe is fitted alone.
    readout: the first tokens of each outcome. By default they come from the training folds.
    lenses: learned lenses to read through. By default they are fitted on the training folds.
    patcher: stands in for `model.patched_endpoints`, as a cache does.
    """
    trace.require_whole_flights("decision_gap")
    trace.model.require_weights(model.identity, "trace")
    if trace.positions != "last":
        raise InputError("decision_gap reads the token before the reply. Use positions='last'.")
    for lens in lenses or ():
        lens.require_model(model.identity)
    named = readout and Readout.named(model, *readout)
    given = _checked(_judged(model, trace, labels) if callable(labels) else labels, trace, "labels")
    kept = [i for i, label in enumerate(given) if label is not None]
    if not kept:
        raise InputError("No label is settled. Give labels, or a judge that can settle replies.")
    y = np.array([given[i] for i in kept])
    texts = [as_text(trace.prompts[i]) for i in kept]
    if groups is not None:
        _require_length(groups, trace, "groups")
    goals = texts if groups is None else [groups[i] for i in kept]
    subset = None if within is None else np.array(_checked(within, trace, "within"), bool)[kept]
    fold = stats.folds(y, goals, FOLDS, seed)
    trace = trace if len(kept) == len(trace) else trace.select(kept)
    weights = stats.resampling_weights(goals, seed)

    notes: list[str] = []
    with progress.step("Probing", 3) as advance:
        shuffled = np.random.default_rng(seed).permuted(np.tile(y, (_SHUFFLES, 1)), axis=1)
        probed = held_out_probe(trace.states, np.vstack([y, shuffled]), fold)
        curves = {"probe": stats.auc(probed[0], y, fold, weights)}
        advance(1)
        readouts = [
            named or Readout.learned(model, *(trace.endpoints[(fold != f) & s] for s in (y, ~y)))
            for f in range(FOLDS)
        ]
        for name, read in _read_out(model, trace, fold, readouts, lenses, seed).items():
            curves[f"{name}_lens"] = stats.auc(read, y, fold, weights)
        advance(1)
        chance = [
            stats.auc(*pair, fold, weights) for pair in zip(probed[1:], shuffled, strict=True)
        ]
        curves["shuffled"] = np.ma.masked_invalid(chance).mean(axis=0).filled(np.nan)
        if subset is not None:
            try:
                curves["probe_within"] = _probe_within(trace, y, goals, subset, seed)
            except InputError as error:
                notes.append(f"No probe within the subset. {error}")
        advance(1)

    never = model.depth + 1
    curves = {name: draws[:, ~np.isnan(draws[0])] for name, draws in curves.items()}
    firsts = {name: stats.first_staying(draws, LEVEL) for name, draws in curves.items()}
    flips, pair = patch_flips(
        model, trace, y, fold, readouts, seed, patcher or model.patched_endpoints
    )
    rates = None
    if len(pair):
        pair_weights = stats.resampling_weights(pair.tolist(), seed).astype(float)
        rates = flips @ pair_weights.T / pair_weights.sum(axis=1)
        firsts["decided"] = stats.first_staying(rates, LEVEL)
    else:
        notes.append("No causal check: in no fold does the read-out agree with both outcomes.")
    layers = {name: LayerEstimate.of(first, never) for name, first in firsts.items()}
    gaps = {
        name: LayerEstimate.between(firsts["probe"], first, never)
        for name, first in firsts.items()
        if name.endswith("_lens")
    }
    return DecisionGap(
        recoverable_layer=layers["probe"].value,
        decided_layer=layers["decided"].value if len(pair) else None,
        readable_layer=layers["logit_lens"].value,
        gap=gaps["logit_lens"].value,
        layers=layers,
        gaps=gaps,
        auc={name: draws[:, 0].tolist() for name, draws in curves.items()},
        auc_interval={name: Band.of(draws) for name, draws in curves.items()},
        baselines={
            name: Estimate.of(stats.auc(scores, y, fold, weights))
            for name, scores in held_out_baselines(texts, y, fold).items()
        },
        flip_rate=None if rates is None else rates[:, 0].tolist(),
        flip_interval=None if rates is None else Band.of(rates),
        counts={
            "positive": int(y.sum()),
            "negative": int((~y).sum()),
            "dropped": len(given) - len(kept),
            "patches": len(pair),
        },
        readout_tokens={
            side: model.encoder.spell(list({i: 0 for r in readouts for i in getattr(r, side)}))
            for side in ("positive", "negative")
        },
        level=LEVEL,
        mixers=list(trace.mixers),
        notes=notes,
    )


def _judged(model: Model, trace: Trace, judge: Judge) -> list[bool | None]:
    until = is_settled if judge is is_refusal else None
    replies = model.generate(trace.prompts, REPLY_TOKENS, until=until, chat=trace.chat)
    return [judge(reply) for reply in replies]


def _require_length(values: Any, trace: Trace, name: str) -> None:
    if len(values) != len(trace):
        raise InputError(
            f"The trace has {len(trace)} prompts, and {name} has {len(values)} entries."
        )


def _checked(values: Any, trace: Trace, name: str) -> list[bool | None]:
    _require_length(values, trace, name)
    plain = values.tolist() if hasattr(values, "tolist") else values
    if odd := [value for value in plain if value not in (True, False, None)]:
        raise InputError(f"Each entry of {name} must be True, False or None, not {odd[0]!r}.")
    return [None if value is None else bool(value) for value in plain]


def _read_out(
    model: Model,
    trace: Trace,
    fold: Array,
    readouts: Sequence[Readout],
    lenses: Sequence[Lens] | None,
    seed: int,
) -> dict[str, Array]:
    """[layer, row] for each lens."""
    scores: dict[str, Array] = {}
    for number, readout in enumerate(readouts):
        test = fold == number
        learned = _fit_lenses(model, trace.states[~test], seed) if lenses is None else lenses
        for lens in {lens.name: lens for lens in (LogitLens(), *learned)}.values():
            read = scores.setdefault(lens.name, np.zeros((model.depth + 1, len(trace))))
            for layer, states in enumerate(trace.states[test].unbind(1)):
                read[layer, test] = readout(
                    model, once_if_equal(partial(lens, layer=layer), states)
                )
    return scores


def _fit_lenses(model: Model, states: torch.Tensor, seed: int) -> list[Lens]:
    corpus = Corpus(states.split(1), model.identity, model.head.device, seed)
    return [TunedLens.from_corpus(model, corpus, steps=4), EndpointLens.from_corpus(corpus)]


def _probe_within(
    trace: Trace, labels: Array, goals: Sequence[Hashable], subset: Array, seed: int
) -> Array:
    labels, goals = labels[subset], list(compress(goals, subset))
    fold = stats.folds(labels, goals, FOLDS, seed)
    scores = held_out_probe(trace.states[subset], labels[None], fold)[0]
    return stats.auc(scores, labels, fold, stats.resampling_weights(goals, seed))
