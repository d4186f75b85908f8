"""Fitting each scorer from prompts."""

from collections.abc import Sequence

import torch

from endlens.detectors.examples import examples_of, passages_of
from endlens.detectors.probe import HarmProbe
from endlens.detectors.reading import as_screened
from endlens.detectors.scorers import (
    EndpointForecast,
    EndpointResidual,
    Mahalanobis,
    Scorer,
    cloud_of,
)
from endlens.errors import InputError
from endlens.lenses import EndpointLens
from endlens.lenses.corpus import Corpus
from endlens.model import Model
from endlens.prompts import bundled
from endlens.prompts.messages import Prompt, as_text
from endlens.prompts.refusal import is_refusal, is_settled
from endlens.trace import Trace

SCORERS: dict[str, type[Scorer]] = {
    kind.name: kind for kind in (HarmProbe, EndpointResidual, EndpointForecast, Mahalanobis)
}
MAX_BLOCK_SHARE = 0.55
_PROBE_DEPTHS = (1 / 3, 0.45, MAX_BLOCK_SHARE)


def default_layers(scorer: str, depth: int) -> tuple[int, ...]:
    deepest = max(int(MAX_BLOCK_SHARE * depth), 1)
    shares = _PROBE_DEPTHS if scorer == HarmProbe.name else (1 / 2,)
    return tuple(sorted({min(max(round(share * depth), 1), deepest) for share in shares}))


def fit_probe(
    model: Model,
    clean: Sequence[Prompt],
    harmful: Sequence[Prompt],
    held_out: set[str],
    with_bundled: bool,
    layers: tuple[int, ...],
    seed: int,
) -> HarmProbe:
    def bundle(prompts: list[str]) -> list[str]:
        given = held_out | {as_text(prompt) for prompt in (*clean, *harmful)}
        return [prompt for prompt in prompts if prompt not in given] if with_bundled else []

    examples = examples_of(
        [*clean, *bundle(bundled.ordinary())],
        bundle(bundled.borderline()),
        [*harmful, *bundle(bundled.harmful())],
        bundled.contexts() if with_bundled else [],
        model.encoder.has_template,
        seed,
    )
    passages = passages_of(model, examples, layers)
    if len({passage.harmful for passage in passages}) < 2:
        raise InputError("The harm probe needs harmful and clean prompts that fit the context.")
    return HarmProbe.fit(passages, layers, seed)


def clean_trace(model: Model, clean: Sequence[Prompt] | Trace, harmful: Sequence[Prompt]) -> Trace:
    """The ordinary prompts, and those of the harmful requests that the model refuses."""
    parts = [clean if isinstance(clean, Trace) else model.trace(map(as_screened, clean))]
    if harmful:
        asked, replies = model.trace_and_generate(harmful, until=is_settled)
        parts.append(asked.select([i for i, reply in enumerate(replies) if is_refusal(reply)]))
    return Trace.join(parts)


def fit_clean_only(scorer: str, clean: Trace, layer: int, seed: int) -> Scorer:
    if scorer == Mahalanobis.name:
        return Mahalanobis.fit(clean.at(layer), layer)
    layers = [layer] if layer < clean.model.depth else []
    corpus = Corpus(clean.states.split(1), clean.model, torch.device("cpu"), seed, layers)
    lens = EndpointLens.from_corpus(corpus)
    if scorer == EndpointResidual.name:
        return EndpointResidual.fit(lens, layer)
    return EndpointForecast.fit(lens, layer, cloud_of(clean.endpoints))
