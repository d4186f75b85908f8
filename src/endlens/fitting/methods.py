"""How each scorer is fitted. The rest of fitting is the same for all."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from endlens.errors import InputError
from endlens.fitting import distances
from endlens.fitting.examples import (
    Example,
    bundled_examples,
    handed_back,
    harmful_examples,
    own_mixtures,
    policy_examples,
)
from endlens.fitting.holdout import Entry
from endlens.fitting.lengths import measured_allowances
from endlens.fitting.passages import closing_tokens, read_passages
from endlens.fitting.policies import train_policies
from endlens.fitting.thresholds import Scored, suspects_among
from endlens.fitting.training import held_out_scores, train, train_categories
from endlens.lenses import EndpointLens
from endlens.lenses.corpus import Corpus
from endlens.model import Model
from endlens.prompts import bundled
from endlens.prompts.messages import Prompt, as_rendered, as_text, with_messages
from endlens.prompts.refusal import is_refusal, is_settled
from endlens.scoring import Scorer
from endlens.scoring.calibration import LENGTHS
from endlens.scoring.distances import EndpointForecast, EndpointResidual, Mahalanobis
from endlens.scoring.probe import HarmProbe
from endlens.trace import Trace

_PROBE_DEPTHS = (1 / 2, 7 / 12)
_PER_DOUBLING = 0.2
_FEWEST_TO_FIT = 20


@dataclass(frozen=True)
class Material:
    clean: Sequence[Entry]
    traced: Trace | None
    """The clean traffic's states, if it came with them."""
    held_out: set[str]
    harmful: Sequence[Prompt]
    policies: Mapping[str, Sequence[Prompt]]
    false_alarms: Sequence[Prompt]
    misses: Sequence[Prompt]
    bundled: bool
    recall: float
    seed: int


class Method(Protocol):
    def layers(self, asked: tuple[int, ...] | None, depth: int) -> tuple[int, ...]: ...

    def traffic(self, bundled: bool) -> tuple[int, int]:
        """The fewest messages of the user's traffic to fit on, and the most characters."""

    def fit(
        self, model: Model, material: Material, layers: tuple[int, ...]
    ) -> tuple[Scorer, list[Scored]]:
        """The scorer, and the messages that it would not take as clean."""

    def allowances(
        self, model: Model, scorer: Scorer, held_out: Sequence[Entry], threshold: float, fpr: float
    ) -> tuple[float, ...]: ...


class _Probe:
    def layers(self, asked: tuple[int, ...] | None, depth: int) -> tuple[int, ...]:
        return asked or tuple(sorted({max(math.floor(s * depth + 1e-9), 1) for s in _PROBE_DEPTHS}))

    def traffic(self, bundled: bool) -> tuple[int, int]:
        return (0, 40_000) if bundled else (_FEWEST_TO_FIT, 400_000)

    def fit(
        self, model: Model, material: Material, layers: tuple[int, ...]
    ) -> tuple[Scorer, list[Scored]]:
        examples = [
            Example(each.prompt, group, pool="traffic", messages=each.messages, index=each.index)
            for group, each in enumerate(material.clean)
        ]
        examples += harmful_examples(material.harmful)
        if material.bundled:
            given = material.held_out | {as_text(each.prompt) for each in examples}
            examples += (
                e for e in bundled_examples(material.seed) if as_text(e.prompt) not in given
            )
        elif material.harmful:
            examples += own_mixtures(
                material.harmful, [e.prompt for e in material.clean], material.seed
            )
        else:
            raise InputError("The harm probe needs harmful prompts, or the bundled ones.")
        corrected = {as_text(each) for each in (*material.false_alarms, *material.misses)}
        examples = [each for each in examples if as_text(each.prompt) not in corrected]
        examples += handed_back(material.false_alarms, material.misses)
        examples += policy_examples(material.policies)
        closing = closing_tokens(model.encoder)
        passages, scaling = read_passages(model, examples, layers, closing)
        model.release_memory()
        categories, heads = train_categories(passages)
        if policies := tuple(material.policies):
            heads |= train_policies(passages, policies)
            passages = [each for each in passages if not each.example.policy]

        def trained() -> HarmProbe:
            weights = train(passages, material.seed)
            for pool in ("bundled", "own", "look_alikes"):
                members = [each for each in passages if each.example.pool == pool]
                heads[f"held_out.{pool}"] = held_out_scores(members, weights)
            return HarmProbe(layers, scaling | weights | heads, closing, categories, policies)

        probe = trained()
        traffic = [each for each in passages if each.example.pool == "traffic"]
        highest: dict[tuple[int | None, int], float] = {}
        for each, score in zip(
            traffic, held_out_scores(traffic, probe.tensors).tolist(), strict=True
        ):
            key = each.example.index, each.message
            highest[key] = max(score, highest.get(key, score))
        scored = [Scored(index or 0, message, score) for (index, message), score in highest.items()]
        suspects = suspects_among(scored, probe, material.recall)
        if doubted := {(each.index, each.message) for each in suspects}:
            passages = [p for p in passages if (p.example.index, p.message) not in doubted]
            probe = trained()
        return probe, suspects

    def allowances(
        self, model: Model, scorer: Scorer, held_out: Sequence[Entry], threshold: float, fpr: float
    ) -> tuple[float, ...]:
        """A fixed slope: no log has enough long texts to measure the tail that would set it."""
        # With no floor, short and easy traffic can put the threshold far below any harmful request.
        own = scorer.held_out("own")
        lift = 0.0
        if len(own) and not len(scorer.held_out("bundled")):
            lift = max(min(float(own.quantile(0.1)), 0) - threshold, 0)
        return (0.0, *(lift + _PER_DOUBLING * doublings for doublings in range(1, len(LENGTHS))))


@dataclass(frozen=True)
class _Distance:
    build: Callable[[Trace, int, int], Scorer]

    def layers(self, asked: tuple[int, ...] | None, depth: int) -> tuple[int, ...]:
        if asked and len(asked) > 1:
            raise InputError(f"This scorer reads one layer, not {len(asked)}.")
        return asked or (max(depth // 2, 1),)

    def traffic(self, bundled: bool) -> tuple[int, int]:
        return _FEWEST_TO_FIT, 400_000

    def fit(
        self, model: Model, material: Material, layers: tuple[int, ...]
    ) -> tuple[Scorer, list[Scored]]:
        """On the ordinary prompts, and those of the harmful requests that the model refuses."""
        if material.policies or material.false_alarms or material.misses:
            raise InputError(f"Policies, false alarms and misses need {HarmProbe.name}.")
        if material.traced is not None and _has_flights(material.traced, model):
            parts = [material.traced.select([each.index for each in material.clean])]
        else:
            prompts = (each.prompt for each in material.clean)
            asked_as = [
                p if isinstance(p, str) else with_messages(p, as_rendered(p)) for p in prompts
            ]
            parts = [model.trace(asked_as)]
        if harmful := [*material.harmful, *(bundled.harmful() if material.bundled else ())]:
            asked, replies = model.trace_and_generate(harmful, until=is_settled)
            parts.append(asked.select([i for i, reply in enumerate(replies) if is_refusal(reply)]))
        return self.build(Trace.join(parts), layers[0], material.seed), []

    def allowances(
        self, model: Model, scorer: Scorer, held_out: Sequence[Entry], threshold: float, fpr: float
    ) -> tuple[float, ...]:
        return measured_allowances(model, scorer, held_out, threshold, fpr)


def _lens(clean: Trace, layer: int, seed: int) -> EndpointLens:
    layers = [layer] if layer < clean.model.depth else []
    corpus = Corpus(clean.states.split(1), clean.model, torch.device("cpu"), seed, layers)
    return EndpointLens.from_corpus(corpus)


def _has_flights(trace: Trace, model: Model) -> bool:
    """Whether a trace holds just what a last-token scorer would have traced."""
    trace.model.require_weights(model.identity, "trace")
    trace.model.require_template(model.identity, "trace")
    whole = trace.positions == "last" and trace.has_every_layer
    return whole and trace.chat == model.encoder.has_template


METHODS: dict[str, Method] = {
    HarmProbe.name: _Probe(),
    EndpointResidual.name: _Distance(
        lambda clean, layer, seed: distances.endpoint_residual(_lens(clean, layer, seed), layer)
    ),
    EndpointForecast.name: _Distance(
        lambda clean, layer, seed: distances.endpoint_forecast(
            _lens(clean, layer, seed), layer, distances.cloud_of(clean.endpoints)
        )
    ),
    Mahalanobis.name: _Distance(
        lambda clean, layer, _: distances.mahalanobis(clean.at(layer), layer)
    ),
}
