"""Out-of-fold scores of the probe and the lenses. The states are read a layer at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor

from endlens import progress, stats
from endlens.analysis.classes import FOLDS, Split
from endlens.analysis.output import Output
from endlens.analysis.probes import fit_probe, held_out_probe
from endlens.equal_rows import once_if_equal
from endlens.lenses import EndpointLens, Lens, LogitLens, TunedLens
from endlens.lenses.corpus import Corpus
from endlens.model import Model
from endlens.results.held_out import contrasts
from endlens.side_by_side import each_layer
from endlens.stats import Array
from endlens.trace import Trace

_SHUFFLES = 20
_TUNED_STEPS = 4


@dataclass(frozen=True)
class Probed:
    scores: Array
    """[layer, contrast, row]"""
    weights: Array
    """[layer, contrast, width + 1], fitted on all rows."""
    chance: Array
    """[layer, shuffle, contrast]: the AUC of a probe on shuffled labels."""


def probed(trace: Trace, split: Split, seed: int) -> Probed:
    members, by_layer = _with_shuffles(split, seed), []

    def at(layer: int) -> tuple[Array, Array, Array]:
        states = trace.at(layer)[split.rows]
        scores, chance = _beside_chance(states, members, split.fold)
        return scores, fit_probe(states, members[0]).float().numpy(), chance

    with progress.step("Probing", len(trace.layers)) as advance:
        for found in each_layer(at, trace.layers):
            by_layer.append(found)
            advance(1)
    return Probed(*map(np.array, zip(*by_layer, strict=True)))


def by_chance(states: Tensor, split: Split, seed: int) -> Array:
    """A probe's AUC on each shuffle of the labels."""
    return np.asarray(_beside_chance(states, _with_shuffles(split, seed), split.fold)[1].mean(1))


def _with_shuffles(split: Split, seed: int) -> Array:
    """[1 + shuffle, contrast, row]"""
    shuffles = stats.shuffled(split.labels, split.groups, _SHUFFLES, seed)
    return np.array([contrasts(y, len(split.classes)) for y in (split.labels, *shuffles)])


def _beside_chance(states: Tensor, members: Array, fold: Array) -> tuple[Array, Array]:
    targets = members.reshape(-1, len(states))
    scores = held_out_probe(states, targets, fold)
    aucs = [stats.auc(*each, fold) for each in zip(scores, targets, strict=True)]
    return scores[: members.shape[1]].copy(), np.reshape(aucs, members.shape[:2])[1:]


def probed_within(trace: Trace, split: Split) -> Array:
    """[layer, contrast, row], with no shuffles."""
    states = (trace.at(layer)[split.rows] for layer in trace.layers)
    return np.array([held_out_probe(each, split.members, split.fold) for each in states])


def through_lens(model: Model, trace: Trace, split: Split, output: Output, lens: Lens) -> Array:
    """[layer, contrast, row]"""
    return np.array(
        [output(model, _foreseen(lens, trace.at(n)[split.rows], n)) for n in trace.layers]
    )


def by_rivals(model: Model, trace: Trace, split: Split, output: Output) -> Iterator[Array]:
    """The logit lens again, with each rival of a learned read-out."""
    for rival in output.rivals:
        yield through_lens(model, trace, split, replace(output, readouts=rival), LogitLens())


def through_fitted_lenses(
    model: Model, trace: Trace, split: Split, output: Output, seed: int
) -> dict[str, Array]:
    """A lens needs no labels, but it learns the endpoints. So it is kept from its fold too."""
    shape, rows = (len(trace.layers), *split.members.shape), np.array(split.rows)
    scores = {kind.name: np.zeros(shape, np.float32) for kind in (TunedLens, EndpointLens)}
    with progress.step("Fitting lenses", FOLDS) as advance:
        for number, readout in enumerate(output.readouts):
            test = split.fold == number
            corpus = Corpus(_flights(trace, rows[~test]), model.identity, model.head.device, seed)
            lenses = (
                TunedLens.from_corpus(model, corpus, _TUNED_STEPS),
                EndpointLens.from_corpus(corpus),
            )
            for layer, states in enumerate(trace.select(rows[test].tolist()).states.unbind(1)):
                for lens in lenses:
                    foreseen = _foreseen(lens, states, layer)
                    scores[lens.name][layer][:, test] = readout(model, foreseen)
            del corpus, lenses  # before the next fold's are made
            advance(1)
    return scores


def _foreseen(lens: Lens, states: Tensor, layer: int) -> Tensor:
    return once_if_equal(partial(lens, layer=layer), states)


def _flights(trace: Trace, rows: Sequence[int] | Array) -> Iterator[Tensor]:
    for start in range(0, len(rows), 256):
        yield from trace.select(list(rows[start : start + 256])).states.split(1)
