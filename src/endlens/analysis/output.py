"""Which tokens stand for each class, and what the model itself answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

from endlens import stats
from endlens.analysis.classes import FOLDS, Split
from endlens.analysis.readout import Named, Readout, log_odds, sides_of, summed_outputs
from endlens.model import Model
from endlens.stats import Array
from endlens.trace import Trace

LEVEL = 0.9


@dataclass(frozen=True)
class Output:
    origin: str
    """"named", "class names" or "learned"."""
    readouts: list[Readout]
    """One for each fold. A learned one has seen only the other folds."""
    fold: Array
    top_tokens: Array
    rivals: Sequence[list[Readout]] = ()
    """Other guesses that would do as well as a learned one."""

    @classmethod
    def of(cls, model: Model, trace: Trace, split: Split, named: Named | None) -> Self:
        endpoints, classes = trace.endpoints[split.rows], split.classes
        sets = split.fold * len(classes) + split.labels
        sums, tops = summed_outputs(model, endpoints, sets, FOLDS * len(classes))
        if named is not None:
            readout = Readout.named(model, trace, sides_of(named, classes))
            return cls("named", [readout] * FOLDS, split.fold, tops)
        # True may stand for anything, so it is no name.
        if not any(isinstance(each, bool) or not str(each).strip() for each in classes):
            readout = Readout.named(model, trace, [[str(each)] for each in classes], any_case=True)
            guess = cls("class names", [readout] * FOLDS, split.fold, tops)
            final = map(stats.auc, readout(model, endpoints), split.members)
            separates = isinstance(classes[0], str) and np.mean(list(final)) >= LEVEL
            if not readout.shared and (separates or guess.is_answer.mean() >= 0.5):
                return guess
        by_fold = sums.view(FOLDS, len(classes), -1)
        training = [by_fold[np.arange(FOLDS) != number].sum(dim=0) for number in range(FOLDS)]
        learned = list(map(Readout.learned, training))
        rivals = zip(*map(Readout.narrowed, learned, training), strict=True)
        return cls("learned", learned, split.fold, tops, list(map(list, rivals)))

    @property
    def is_answer(self) -> Array:
        """For each prompt, whether its likeliest next token is one of the read-out's."""
        known = [set().union(*readout.tokens) for readout in self.readouts]
        return np.array(
            [top in known[f] for top, f in zip(self.top_tokens, self.fold, strict=True)]
        )

    @property
    def tokens(self) -> list[list[int]]:
        """By class, those that any fold used."""
        by_class = zip(*(readout.tokens for readout in self.readouts), strict=True)
        return [list({token: 0 for side in sides for token in side}) for sides in by_class]

    @property
    def steady_tokens(self) -> list[list[int]] | None:
        """By class, those that every fold used, if each class has some of its own."""
        by_class = zip(*(readout.tokens for readout in self.readouts), strict=True)
        steady = Readout([sorted(set.intersection(*map(set, sides))) for sides in by_class])
        return steady.tokens if all(steady.tokens) and not steady.shared else None

    def logits(self, model: Model, endpoints: Tensor) -> Array:
        """[class, row], each row by its own fold's read-out."""
        logits = np.zeros((len(self.readouts[0].tokens), len(endpoints)), np.float32)
        for number, readout in enumerate(self.readouts):
            logits[:, self.fold == number] = readout.logits(model, endpoints[self.fold == number])
        return logits

    def __call__(self, model: Model, endpoints: Tensor) -> Array:
        """[contrast, row]"""
        return log_odds(self.logits(model, endpoints))
