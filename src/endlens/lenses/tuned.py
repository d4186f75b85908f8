"""The tuned lens: an affine map for each layer, trained on KL to the final distribution.

It starts from the least-squares map. Gradient steps then learn a correction in whitened
coordinates, where one learning rate suits every layer, and a layer keeps it only if it helps on
held-out prompts.
"""

from collections.abc import Sequence
from functools import partial
from typing import Self

import torch
from torch import Tensor

from endlens import progress
from endlens.errors import InputError
from endlens.lenses.corpus import Corpus
from endlens.lenses.lens import Lens
from endlens.lenses.sources import Source, flights_of, logit_batch
from endlens.model import Model
from endlens.side_by_side import each_layer

STEPS = 56
_RANK = 256
_RATE = 2e-3
_MAX_EPOCHS = 2
_BY_PROBABILITY, _AT_RANDOM = 4096, 512
_LAYERS_AT_ONCE = 4


class TunedLens(Lens):
    name = "tuned"

    @classmethod
    def fit(
        cls,
        model: Model,
        source: Source,
        *,
        chat: bool | None = None,
        steps: int = STEPS,
        seed: int = 0,
    ) -> Self:
        """Fit on every position of some texts, or on a trace. `steps` bounds the gradient steps."""
        if steps < 0:
            raise InputError(f"steps must be 0 or more, not {steps}.")
        corpus = Corpus(flights_of(model, source, chat), model.identity, model.head.device, seed)
        return cls.from_corpus(model, corpus, steps)

    @classmethod
    @torch.inference_mode(False)
    def from_corpus(cls, model: Model, corpus: Corpus, steps: int = STEPS) -> Self:
        size = logit_batch(model)
        random = torch.Generator().manual_seed(corpus.seed)
        epochs = [torch.randperm(len(corpus.sample), generator=random) for _ in range(_MAX_EPOCHS)]
        batches = [batch for order in epochs for batch in order.split(size)][:steps]
        with progress.step("Fitting the tuned lens", model.depth + len(batches)) as advance:
            corrections = []
            for correction in each_layer(partial(_Correction, corpus), range(model.depth)):
                corrections.append(correction)
                advance(1)
            for step, batch in enumerate(batches):
                rows = corpus.sample[batch]
                _descend(_Targets(model, rows, random), corrections, rows, 1 - step / len(batches))
                advance(1)
            if batches:
                rows = corpus.held_out[:: -(-len(corpus.held_out) // size)]
                _drop_unhelpful(_Targets(model, rows, random), corrections, rows)
        tensors = {name: part for each in corrections for name, part in each.tensors().items()}
        return cls(model.identity, tensors)


class _Correction:
    def __init__(self, corpus: Corpus, layer: int) -> None:
        self._corpus, self._layer = corpus, layer
        self._start = corpus.least_squares(layer)
        self._whiten = corpus.whitening(layer, _RANK)
        states, endpoints = corpus.pairs(corpus.held_out, layer)
        # Steps are taken in units of the error that is left, dimension by dimension.
        self._unit = (self._start(states) - endpoints).abs().mean(dim=0)
        self.weight = states.new_zeros(self._whiten.matrix.shape[1], states.shape[1])
        self.bias = states.new_zeros(states.shape[1])
        self.optimizer = torch.optim.Adam(
            [self.weight.requires_grad_(), self.bias.requires_grad_()],
            betas=(0.8, 0.99),
            fused=True,
        )

    def predict(self, rows: Tensor, corrected: bool = True) -> Tensor:
        states = self._corpus.pairs(rows, self._layer)[0]
        if not corrected:
            return self._start(states)
        return (
            self._start(states) + (self._whiten(states) @ self.weight + 8 * self.bias) * self._unit
        )

    def tensors(self) -> dict[str, Tensor]:
        change = self._whiten.matrix @ (self.weight.detach() * self._unit)
        bias = self._start.bias + 8 * self.bias.detach() * self._unit - self._whiten.center @ change
        weight = self._start.weight + change
        return {f"{self._layer}.weight": weight.cpu(), f"{self._layer}.bias": bias.cpu()}


class _Targets:
    """The final distributions of some rows, over a sample of the vocabulary.

    A token is drawn with a chance that follows its mean probability in these rows, and its logit is
    raised by the log of one over that chance. So the likely tokens are all there, and a few others
    stand for the tail. Nearly all of a step's cost is the head, which now has far fewer rows.
    """

    def __init__(self, model: Model, rows: Tensor, random: torch.Generator) -> None:
        self._head = model.head
        logits = model.unembed(rows[:, -1].to(model.head.device))
        mean = logits.softmax(dim=-1).mean(dim=0).cpu()
        chance = (_BY_PROBABILITY * mean + _AT_RANDOM / len(mean)).clamp_max(1)
        drawn = (torch.rand(len(mean), generator=random) < chance).nonzero()[:, 0]
        self._tokens, self._lift = drawn.tolist(), -chance[drawn].log().to(logits.device)
        self.final = (logits[:, self._tokens] + self._lift).softmax(dim=-1)

    def logits(self, endpoints: Sequence[Tensor]) -> Tensor:
        """[layer, row, token], from a prediction by each of some layers."""
        logits = self._head(torch.cat(list(endpoints))[None], self._tokens)[0]
        return (logits.to(self._lift) + self._lift).view(len(endpoints), *self.final.shape)


def _in_groups(corrections: list[_Correction]) -> list[list[_Correction]]:
    starts = range(0, len(corrections), _LAYERS_AT_ONCE)
    return [corrections[start : start + _LAYERS_AT_ONCE] for start in starts]


def _descend(targets: _Targets, corrections: list[_Correction], rows: Tensor, pace: float) -> None:
    for group in _in_groups(corrections):
        with torch.enable_grad():
            logits = targets.logits([each.predict(rows) for each in group])
        # The gradient of KL in the logits is the difference of the two distributions.
        slope = logits.detach().softmax(dim=-1).sub_(targets.final)
        learned = [part for each in group for part in (each.weight, each.bias)]
        for part, gradient in zip(
            learned, torch.autograd.grad(logits, learned, slope), strict=True
        ):
            part.grad = gradient
        for each in group:
            each.optimizer.param_groups[0]["lr"] = _RATE * pace
            each.optimizer.step()


@torch.no_grad()
def _drop_unhelpful(targets: _Targets, corrections: list[_Correction], rows: Tensor) -> None:
    for each in corrections:
        logits = targets.logits([each.predict(rows, corrected) for corrected in (True, False)])
        with_it, without = (targets.final * logits.log_softmax(dim=-1)).sum(dim=(1, 2))
        if not with_it > without:
            each.weight.zero_()
            each.bias.zero_()
