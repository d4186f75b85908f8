"""Reading a decision off the output: the log-odds of one set of tokens against another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from endlens.equal_rows import once_if_equal
from endlens.errors import InputError
from endlens.lenses.sources import logit_batch
from endlens.model import Model
from endlens.stats import Array

Token = str | int

_MOST_TOKENS = 8
_LEAST_SHARE = 0.1  # of the lean of a side's strongest token


@dataclass(frozen=True)
class Readout:
    positive: list[int]
    negative: list[int]

    @classmethod
    def named(cls, model: Model, positive: Sequence[Token], negative: Sequence[Token]) -> Self:
        sides = [
            sorted({_id_of(model, token) for token in ([s] if isinstance(s, str | int) else s)})
            for s in (positive, negative)
        ]
        if not all(sides) or set(sides[0]) & set(sides[1]):
            raise InputError("Each side of a read-out needs tokens, and none may be on both.")
        return cls(*sides)

    @classmethod
    def learned(cls, model: Model, positive: Tensor, negative: Tensor) -> Self:
        """The first tokens that most set the endpoints of one outcome apart from the other's."""
        lean = _mean_distribution(model, positive) - _mean_distribution(model, negative)
        tops = (side.topk(min(_MOST_TOKENS, len(lean))) for side in (lean, -lean))
        return cls(
            *(top.indices[top.values >= _LEAST_SHARE * top.values[0]].tolist() for top in tops)
        )

    def __call__(self, model: Model, endpoints: Tensor) -> Array:
        def odds(rows: Tensor) -> Tensor:
            logits = model.unembed(rows, self.positive + self.negative)
            positive, negative = logits.tensor_split([len(self.positive)], dim=-1)
            return positive.logsumexp(dim=-1) - negative.logsumexp(dim=-1)

        return once_if_equal(odds, endpoints).numpy()

    def margin(self, model: Model, endpoints: Tensor) -> Array:
        """How far the best positive token is ahead of every other, as greedy decoding sees it."""

        def lead(batch: Tensor) -> Tensor:
            logits = model.unembed(batch.to(model.head.device))
            best = logits[:, self.positive].amax(dim=-1)
            logits[:, self.positive] = -torch.inf
            return (best - logits.amax(dim=-1)).cpu()

        size = logit_batch(model)
        return once_if_equal(
            lambda rows: torch.cat([*map(lead, rows.split(size))]), endpoints
        ).numpy()


def _mean_distribution(model: Model, endpoints: Tensor) -> Tensor:
    batches = endpoints.split(logit_batch(model))
    sums = (model.unembed(batch.to(model.head.device)).softmax(-1).sum(0) for batch in batches)
    return sum(sums, torch.tensor(0.0)) / len(endpoints)


def _id_of(model: Model, token: Token) -> int:
    ids = model.encoder.split(token).tolist() if isinstance(token, str) else [token]
    if len(ids) != 1 or not 0 <= ids[0] < model.head.vocabulary:
        pieces = f": it splits into {model.encoder.spell(ids)}" if len(ids) > 1 else ""
        raise InputError(f"The read-out token {token!r} is not one token of the model{pieces}.")
    return int(ids[0])
