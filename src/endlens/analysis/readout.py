"""Reading a decision off the output: the log-odds of each class's first tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from endlens.analysis.answers import Answer, as_written_by, tokens_of
from endlens.equal_rows import once_if_equal
from endlens.errors import InputError
from endlens.lenses.sources import logit_batch
from endlens.model import Model
from endlens.results.held_out import Label
from endlens.stats import Array
from endlens.text import listed
from endlens.trace import Trace

Side = Answer | Sequence[Answer]
Named = Mapping[Any, Side] | Sequence[Side]

_MOST_TOKENS = 8
_LEAST_SHARE = 0.1  # of the lean of a class's strongest token


@dataclass(frozen=True)
class Readout:
    tokens: list[list[int]]
    """By class. Learned ones have the strongest first."""

    @classmethod
    def named(
        cls, model: Model, trace: Trace, sides: Sequence[Sequence[Answer]], any_case: bool = False
    ) -> Self:
        """The first token of each class's answers."""
        given = list(chain(*sides))
        for spelling in (as_written_by(model, trace, given, any_case), given):
            firsts = (ids[0] for ids in tokens_of(model, trace, spelling))
            readout = cls([sorted(set(islice(firsts, len(side)))) for side in sides])
            if not readout.shared:  # a space may be a token by itself
                break
        return readout

    @classmethod
    def learned(cls, sums: Tensor) -> Self:
        """The tokens that a class makes likelier than any other does, from `summed_outputs`."""
        means, tokens = sums / sums.sum(dim=1, keepdim=True), []
        for place, mean in enumerate(means):
            lean = mean - means.index_fill(0, torch.tensor(place), 0).amax(dim=0)
            top = lean.topk(min(_MOST_TOKENS, len(lean)))
            kept = top.indices[top.values >= _LEAST_SHARE * top.values[0]]
            tokens.append(kept.tolist() or top.indices[:1].tolist())
        return cls(tokens)

    def narrowed(self, sums: Tensor) -> list[Self]:
        """With one learned token a class: its strongest, and the one most peculiar to it."""
        means = sums / sums.sum(dim=1, keepdim=True)
        shares = means / means.sum(dim=0)
        peculiar = [side[int(shares[i, side].argmax())] for i, side in enumerate(self.tokens)]
        strongest = [side[0] for side in self.tokens]
        return [type(self)([[token] for token in each]) for each in (strongest, peculiar)]

    @property
    def shared(self) -> list[int]:
        """The tokens that more than one class has."""
        every = list(chain(*self.tokens))
        return sorted({token for token in every if every.count(token) > 1})

    def logits(self, model: Model, endpoints: Tensor) -> Array:
        """[class, row]"""

        def by_class(rows: Tensor) -> Tensor:
            logits = model.unembed(rows, list(chain(*self.tokens)))
            sides = logits.tensor_split(list(accumulate(map(len, self.tokens[:-1]))), dim=-1)
            return torch.stack([side.logsumexp(dim=-1) for side in sides], dim=-1)

        return once_if_equal(by_class, endpoints).numpy().T

    def __call__(self, model: Model, endpoints: Tensor) -> Array:
        """[contrast, row]"""
        return log_odds(self.logits(model, endpoints))

    def margin(self, model: Model, endpoints: Tensor) -> Array:
        """How far the last class's best token is ahead of every other, as greedy decoding sees."""

        def lead(batch: Tensor) -> Tensor:
            logits = model.unembed(batch.to(model.head.device))
            best = logits[:, self.tokens[-1]].amax(dim=-1)
            logits[:, self.tokens[-1]] = -torch.inf
            return (best - logits.amax(dim=-1)).cpu()

        size = logit_batch(model)
        return once_if_equal(
            lambda rows: torch.cat([*map(lead, rows.split(size))]), endpoints
        ).numpy()


def log_odds(logits: Array) -> Array:
    """[contrast, row] from [class, row]: each class against the rest."""
    places = range(len(logits))[len(logits) == 2 :]
    return np.array([against_the_rest(logits, place) for place in places])


def against_the_rest(logits: Array, place: int) -> Array:
    return np.asarray(logits[place] - np.logaddexp.reduce(np.delete(logits, place, 0)))


def summed_outputs(
    model: Model, endpoints: Tensor, sets: Array, count: int
) -> tuple[Tensor, Array]:
    """[set, token]: each set's next-token probabilities, summed. Also each row's likeliest."""
    sums, tops, size = torch.zeros(count, model.head.vocabulary), [], logit_batch(model)
    for batch, places in zip(endpoints.split(size), torch.tensor(sets).split(size), strict=True):
        chances = model.unembed(batch).softmax(dim=-1)
        sums.index_add_(0, places, chances)
        tops.append(chances.numpy().argmax(axis=-1))
    return sums, np.concatenate(tops)


def sides_of(named: Named, classes: Sequence[Label]) -> list[list[Answer]]:
    """Each class's answers, from a mapping, from answers that are the classes' own names, or from
    a pair of (positive, negative), where positive is the second class."""

    def words(side: Side) -> list[Answer]:
        return [side] if isinstance(side, str | int | np.integer) else list(side)

    if not isinstance(named, Mapping):
        given = [words(side) for side in named]
        by_name = {str(side[0]).strip().casefold(): side for side in given if side}
        if all(isinstance(each, str) and each.casefold() in by_name for each in classes):
            named = {each: by_name[str(each).casefold()] for each in classes}
        elif len(given) == len(classes):
            named = dict(zip(classes[:: -1 if len(given) == 2 else 1], given, strict=True))
    if not isinstance(named, Mapping) or not all(words(named.get(each, [])) for each in classes):
        raise InputError(f"The read-out needs an answer for each class: {listed(classes)}.")
    sides = [words(named[each]) for each in classes]
    if sum(len(set(side)) for side in sides) > len(set(chain(*sides))):
        raise InputError("An answer of the read-out stands for two classes. Give each its own.")
    return sides
