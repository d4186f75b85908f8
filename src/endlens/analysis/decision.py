"""When a model makes up its mind: the recoverable, decided and readable layers, with controls."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np

from endlens import artifacts, stats
from endlens.analysis import grounds, readers
from endlens.analysis.baselines import held_out_baselines
from endlens.analysis.classes import Split, checked_labels, checked_mask, goals_of
from endlens.analysis.output import LEVEL, Output
from endlens.analysis.patching import Patcher, patch_flips
from endlens.analysis.readout import Named
from endlens.errors import InputError
from endlens.lenses import Lens, LogitLens
from endlens.model import Model
from endlens.prompts.messages import as_text
from endlens.prompts.refusal import is_refusal, is_settled
from endlens.results.held_out import HeldOut, Label, Packed
from endlens.results.outcomes import GIVEN, OWN_ANSWER, REFUSAL, DecisionGap, OneClass
from endlens.results.provenance import digest
from endlens.stats import Array, Band, Estimate, LayerEstimate
from endlens.trace import Trace

Labeller = Callable[[str], Label | None]

REPLY_TOKENS = 64
_LOGIT = "logit_lens"
_NO_LAYER = LayerEstimate(None, None, None)
_JUDGED = f"{OWN_ANSWER}, read from its reply"


def decision_gap(
    model: Model,
    trace: Trace,
    labels: Sequence[Label | None] | Labeller = is_refusal,
    *,
    groups: Sequence[Hashable] | None = None,
    within: Sequence[bool] | None = None,
    readout: Named | None = None,
    choices: Sequence[Label | None] | None = None,
    lenses: Sequence[Lens] | None = None,
    seed: int = 0,
    patcher: Patcher | None = None,
) -> DecisionGap:
    """Find the layers at which a decision can be probed, is fixed, and can be read.

    labels: one for each prompt, or a function of the model's greedy reply. None is dropped.
    groups: prompts of one goal, which stay in one fold. Equal prompts always do.
    within: a subset, such as the harmful prompts, on which a second probe is fitted alone.
    readout: each class's answers, as a mapping, or for two classes as (positive, negative). By
        default they are the classes' names if the model uses those, or else are learned.
    choices: the model's own answer to each prompt, where its first token does not tell.
    lenses: learned lenses to read through. By default they are fitted on the training folds.
    patcher: stands in for `model.patched_endpoints`, as a cache does.
    """
    trace.require_whole_flights("decision_gap")
    trace.model.require_weights(model.identity, "trace")
    if trace.positions != "last":
        raise InputError("decision_gap reads the token before the reply. Use positions='last'.")
    for lens in lenses or ():
        lens.require_model(model.identity)
    count, goals = len(trace), goals_of(trace.prompts, groups)
    subset = None if within is None else checked_mask(within, count, "within")
    given = checked_labels(_judged(model, trace, labels) if callable(labels) else labels, count)
    split = Split.of(given, goals, seed)
    texts = [as_text(trace.prompts[row]) for row in split.rows]
    weights = stats.resampling_weights(split.groups, seed)

    output = Output.of(model, trace, split, readout)
    best = output.logits(model, trace.endpoints[split.rows]).argmax(axis=0)
    choices = given if choices is None and callable(labels) else choices
    if choices is None:
        chosen: list[Label | None] = [split.classes[place] for place in best]
    else:
        chosen = list(map(checked_labels(choices, count).__getitem__, split.rows))
    agrees = np.array([split.classes[y] == c for y, c in zip(split.labels, chosen, strict=True)])
    probed = readers.probed(trace, split, seed)
    read = _through_lenses(model, trace, split, output, lenses, seed)
    held_out = HeldOut(
        split.rows,
        list(map(digest, texts)),
        labels=split.labels.tolist(),
        groups=split.groups.tolist(),
        folds=split.fold.tolist(),
        scores={name: Packed.of(each) for name, each in {"probe": probed.scores, **read}.items()},
        taught=["probe", *(read if output.origin == "learned" else ())],
    )
    by_contrast = {name: held_out.auc(name, weights) for name in held_out.scores}
    curves = {name: draws.mean(axis=0) for name, draws in by_contrast.items()}
    baselines = {
        name: Estimate.of(_taught_auc(scores, split, weights))
        for name, scores in held_out_baselines(texts, split.labels, split.fold).items()
    }
    chance = Band.of_one_more(probed.chance.mean(axis=-1))
    crossings = grounds.Crossings(chance.high[-1], never=model.depth + 1)

    notes, is_ruled_out = grounds.one_answer(chosen, split)
    doubts, is_unread = grounds.readout_doubts(
        model, output, split, curves[_LOGIT][-1], chance.high[-1]
    )
    if output.origin == "learned" and not is_unread and not is_ruled_out:
        rivals = [
            crossings.layer(_taught_auc(scores.swapaxes(0, 1), split, weights))
            for scores in readers.by_rivals(model, trace, split, output)
        ]
        doubts = grounds.unsteady(
            crossings.layer(curves[_LOGIT]), rivals, (best == split.labels).mean()
        )
        is_unread = bool(doubts)
    withheld = set(read) if is_ruled_out or is_unread else set()
    notes += doubts + grounds.given_away(baselines, curves["probe"][:, 0].max())
    notes += grounds.too_few(curves["probe"][-1, 0], chance.high[-1]) + split.notes

    if silent := chosen.count(None):
        notes.append(f"The model gave no answer to {silent:,} prompts. They count as not agreeing.")
    if subset is not None:
        try:
            curves["probe_within"] = _probe_within(trace, given, goals, subset, seed)
        except InputError as error:
            notes.append(f"No probe within the subset. {error}")
    firsts = {name: crossings.draws(each, name in withheld) for name, each in curves.items()}
    flips = None
    if not withheld:
        patch = patcher or model.patched_endpoints
        if flips := patch_flips(model, trace, split, output.readouts, seed, patch):
            firsts["decided"] = stats.first_staying(flips.rates, LEVEL)
        else:
            notes.append("No causal check. No fold has two prompts that could be swapped.")
    layers = {name: LayerEstimate.of(first, crossings.never) for name, first in firsts.items()}
    layers.setdefault("decided", _NO_LAYER)
    gaps = {name: crossings.gap(firsts["probe"], firsts[name]) for name in read}

    # Among many classes, one is bound to do better by chance than their mean does.
    of_class = replace(crossings, chance=Band.of_one_more(probed.chance.max(axis=-1)).high[-1])

    def one_class(place: int) -> OneClass:
        mine, own = split.labels == place, {k: v[place % len(v)] for k, v in by_contrast.items()}
        return OneClass(
            prompts=int(mine.sum()),
            chosen=chosen.count(split.classes[place]),
            agreement=stats.grouped_rate(agrees[mine], split.groups[mine]),
            auc={name: draws[:, 0].tolist() for name, draws in own.items()},
            auc_interval=_bands(own, split),
            layers={name: of_class.layer(draws, name in withheld) for name, draws in own.items()},
            flip_rate=flips.from_class(place) if flips else None,
        )

    counts = {"prompts": len(split.rows), "dropped": count - len(split.rows)}
    if len(split.classes) == 2:
        counts |= {"positive": int(split.labels.sum()), "negative": int((split.labels == 0).sum())}
    is_boolean = split.classes == [False, True]  # 0 and 1 too
    return DecisionGap(
        notes=notes,
        decision=REFUSAL if labels is is_refusal else _JUDGED if callable(labels) else GIVEN,
        classes=split.classes,
        recoverable_layer=layers["probe"].value,
        decided_layer=layers["decided"].value,
        readable_layer=layers[_LOGIT].value,
        gap=gaps[_LOGIT].value,
        layers=layers | {"shuffled": _NO_LAYER},
        gaps=gaps,
        mean_difference={k: stats.mean_difference(curves["probe"], curves[k]) for k in read},
        agreement=stats.grouped_rate(agrees, split.groups),
        answered=stats.grouped_rate(output.is_answer, split.groups),
        auc={name: draws[:, 0].tolist() for name, draws in curves.items()}
        | {"shuffled": np.nanmean(probed.chance.mean(axis=-1), axis=1).tolist()},
        auc_interval=_bands(curves, split) | {"shuffled": chance},
        by_class=list(map(one_class, range(len(split.classes)))),
        baselines=baselines,
        flip_rate=flips.rates[:, 0].tolist() if flips else None,
        flip_interval=Band.of(flips.rates) if flips else None,
        counts=counts | {"patches": len(flips.donors) if flips else 0},
        readout=output.origin,
        readout_tokens={
            str(name): model.encoder.spell(tokens)
            for name, tokens in zip(
                ("negative", "positive") if is_boolean else split.classes,
                output.tokens,
                strict=True,
            )
        },
        readout_ids=None if is_unread and output.origin == "learned" else output.steady_tokens,
        chat=trace.chat,
        level=LEVEL,
        mixers=list(trace.mixers),
        held_out=held_out,
        probes=Packed.of(probed.weights),
        provenance=trace.provenance(
            seed,
            labels=given,
            groups=goals,
            within=subset,
            readout=output.tokens,
            lenses=[artifacts.digest(lens.tensors) for lens in lenses] if lenses else None,
        ),
    )


def _judged(model: Model, trace: Trace, judge: Labeller) -> list[Label | None]:
    until = is_settled if judge is is_refusal else None
    replies = model.generate(trace.prompts, REPLY_TOKENS, until=until, chat=trace.chat)
    return [judge(reply) for reply in replies]


def _through_lenses(
    model: Model,
    trace: Trace,
    split: Split,
    output: Output,
    lenses: Sequence[Lens] | None,
    seed: int,
) -> dict[str, Array]:
    scores = {
        name: readers.through_lens(model, trace, split, output, lens)
        for name, lens in {lens.name: lens for lens in (LogitLens(), *(lenses or ()))}.items()
    }
    if lenses is None:
        scores |= readers.through_fitted_lenses(model, trace, split, output, seed)
    return {f"{name}_lens": each for name, each in scores.items()}


def _probe_within(
    trace: Trace, labels: list[Label | None], goals: list[int], subset: list[bool], seed: int
) -> Array:
    kept = [label if inside else None for label, inside in zip(labels, subset, strict=True)]
    split = Split.of(kept, goals, seed)
    scores = readers.probed_within(trace, split).swapaxes(0, 1)
    return _taught_auc(scores, split, stats.resampling_weights(split.groups, seed))


def _taught_auc(scores: Array, split: Split, weights: Array) -> Array:
    """[..., draw] from [contrast, ..., row], pooled over the classes."""
    return np.asarray(stats.held_out_auc(scores, split.members, split.fold, weights, True).mean(0))


def _bands(curves: dict[str, Array], split: Split) -> dict[str, Band]:
    return {name: Band.of_aucs(draws, split.groups.max() + 1) for name, draws in curves.items()}
