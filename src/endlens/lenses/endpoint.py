"""The endpoint lens: a small MLP for each layer, trained to reconstruct the endpoint.

Its skip connection is the least-squares map. The hidden layer learns what that leaves, and is
stopped early on held-out prompts.
"""

from functools import partial
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import gelu

from endlens import progress
from endlens.errors import InputError
from endlens.lenses.corpus import Corpus
from endlens.lenses.lens import Lens
from endlens.lenses.sources import Source, flights_of
from endlens.model import Model
from endlens.side_by_side import each_layer
from endlens.trace import Trace

_RANK, _HIDDEN = 128, 256
_BATCH, _STEPS_PER_CHECK, _MAX_CHECKS, _PATIENCE = 128, 16, 40, 2
_RATE, _MIN_GAIN = 3e-3, 0.002


class EndpointLens(Lens):
    name = "endpoint"

    @classmethod
    def fit(
        cls,
        model_or_trace: Model | Trace,
        source: Source | None = None,
        *,
        chat: bool | None = None,
        seed: int = 0,
    ) -> Self:
        """Fit on a trace, `fit(trace)`, or on every position of some texts, `fit(model, texts)`."""
        if isinstance(model := model_or_trace, Model) and source is not None:
            flights = flights_of(model, source, chat)
            return cls.from_corpus(Corpus(flights, model.identity, model.head.device, seed))
        if isinstance(trace := model_or_trace, Trace) and source is None:
            flights = flights_of(None, trace, chat)
            return cls.from_corpus(Corpus(flights, trace.model, torch.device("cpu"), seed))
        raise InputError("EndpointLens.fit takes a trace, or a model and texts.")

    @classmethod
    @torch.inference_mode(False)
    def from_corpus(cls, corpus: Corpus) -> Self:
        tensors: dict[str, Tensor] = {}
        with progress.step("Fitting the endpoint lens", len(corpus.layers)) as advance:
            fitted = each_layer(partial(_fit_layer, corpus), corpus.layers)
            for layer, parts in zip(corpus.layers, fitted, strict=True):
                tensors |= {f"{layer}.{name}": part.cpu() for name, part in parts.items()}
                advance(1)
        return cls(corpus.model, tensors)


def _fit_layer(corpus: Corpus, layer: int) -> dict[str, Tensor]:
    start, whiten = corpus.least_squares(layer), corpus.whitening(layer, _RANK)

    def examples(rows: Tensor) -> tuple[Tensor, Tensor]:
        states, endpoints = corpus.pairs(rows, layer)
        return whiten(states), endpoints - start(states)

    inputs, left = examples(corpus.sample)
    held_inputs, held_left = examples(corpus.held_out)
    unit = held_left.abs().mean() + 1e-12
    random = torch.Generator().manual_seed(corpus.seed)
    up = torch.randn(inputs.shape[1], _HIDDEN, generator=random).to(inputs) / inputs.shape[1] ** 0.5
    weights = [up, up.new_zeros(_HIDDEN), up.new_zeros(_HIDDEN, left.shape[1])]

    def error(inputs: Tensor, left: Tensor) -> Tensor:
        predicted = gelu(inputs @ weights[0] + weights[1]) @ weights[2]
        return (predicted - left / unit).norm(dim=-1).mean()  # type: ignore[no-any-return]

    best, best_error = [each.clone() for each in weights], float(error(held_inputs, held_left))
    optimizer = torch.optim.Adam([each.requires_grad_() for each in weights], _RATE, fused=True)
    stale = 0
    for _ in range(_MAX_CHECKS):
        for batch in torch.randint(len(inputs), (_STEPS_PER_CHECK, _BATCH), generator=random):
            optimizer.zero_grad()
            with torch.enable_grad():
                error(inputs[batch], left[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            held_error = float(error(held_inputs, held_left))
        stale = 0 if held_error < best_error * (1 - _MIN_GAIN) else stale + 1
        if held_error < best_error:
            best, best_error = [each.detach().clone() for each in weights], held_error
        if stale >= _PATIENCE:
            break
    up = whiten.matrix @ best[0]
    return {
        "weight": start.weight,
        "bias": start.bias,
        "up": up,
        "up_bias": best[1] - whiten.center @ up,
        "down": best[2] * unit,
    }
