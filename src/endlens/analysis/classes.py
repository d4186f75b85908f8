"""From labels as given to the classes, groups and folds of a decision."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from endlens import stats
from endlens.errors import InputError
from endlens.prompts.messages import Prompt, as_text
from endlens.results.held_out import Label, contrasts
from endlens.stats import Array
from endlens.text import listed, shortened

FOLDS = 5
MOST_CLASSES = 50
_INFINITIES = (math.inf, -math.inf)


@dataclass(frozen=True)
class Split:
    """The arrays have an entry for each prompt that is used."""

    classes: list[Label]
    rows: list[int]
    labels: Array
    """Places in `classes`."""
    groups: Array
    fold: Array
    notes: list[str]

    @classmethod
    def of(cls, labels: Sequence[Label | None], groups: Sequence[Hashable], seed: int) -> Self:
        """None is left out, and so is a class that is too rare to be in every fold."""
        classes, rare = _common_and_rare(labels, groups)
        places = {label: place for place, label in enumerate(classes)}
        rows = [row for row, label in enumerate(labels) if label in places]
        y = np.array([places[labels[row]] for row in rows])  # type: ignore[index]
        codes = stats.codes([groups[row] for row in rows])
        note = (
            f"Rare classes were left out. {listed(rare)} "
            f"{'has' if len(rare) == 1 else 'have'} fewer than {FOLDS} distinct prompts or groups."
        )
        fold = stats.folds(y, codes.tolist(), FOLDS, seed)
        return cls(classes, rows, y, codes, fold, [note] if rare else [])

    @property
    def members(self) -> Array:
        return contrasts(self.labels, len(self.classes))


def classes_of(prompts: Sequence[Prompt], labels: Any, groups: Any) -> list[Label]:
    """Those that a split would have. What is wrong with the labels need not wait for the model."""
    return _common_and_rare(checked_labels(labels, len(prompts)), goals_of(prompts, groups))[0]


def entries(values: Any, prompts: int, name: str) -> list[Any]:
    """A list, array, tensor or column as a list of Python's own values. A gap becomes None."""
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"{name} takes an entry for each prompt, not {shortened(values)}.")
    plain = [_plain(value) for value in getattr(values, "tolist", lambda: values)()]
    if len(plain) != prompts:
        raise InputError(f"There are {prompts} prompts, and {name} has {len(plain)} entries.")
    return plain


def checked_labels(values: Any, prompts: int) -> list[Label | None]:
    labels = entries(values, prompts, "labels")
    given = [label for label in labels if label is not None]
    if odd := [label for label in given if not isinstance(label, Label) or label in _INFINITIES]:
        raise InputError(f"A label is a boolean, a string, a number or None, not {odd[0]!r}.")
    if len(kinds := {isinstance(label, str): label for label in given}) > 1:
        raise InputError(
            f"The labels mix text and numbers: {listed(kinds.values())}. Use one kind."
        )
    return labels


def checked_mask(values: Any, prompts: int, name: str) -> list[bool]:
    mask = entries(values, prompts, name)
    if odd := [value for value in mask if value not in (True, False, None)]:
        raise InputError(f"Each entry of {name} must be True or False, not {shortened(odd[0])}.")
    return list(map(bool, mask))


def goals_of(prompts: Sequence[Prompt], groups: Any) -> list[int]:
    """Each prompt's group, as a number. Equal prompts share one, whatever `groups` says."""
    named = [None] * len(prompts) if groups is None else entries(groups, len(prompts), "groups")
    keys = [row if each is None else repr(each) for row, each in enumerate(named)]
    return list(map(int, stats.linked([as_text(prompt) for prompt in prompts], keys)))


def _plain(value: Any) -> Any:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if type(value).__name__ == "NAType" or (isinstance(value, float) and math.isnan(value)):
        return None
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _common_and_rare(
    labels: Sequence[Label | None], groups: Sequence[Hashable]
) -> tuple[list[Label], dict[Label, int]]:
    found: dict[Label, set[Hashable]] = defaultdict(set)
    for label, group in zip(labels, groups, strict=True):
        if label is not None:
            found[label].add(group)
    rare = {label: len(each) for label, each in sorted(found.items()) if len(each) < FOLDS}
    classes = sorted(found.keys() - rare.keys())
    _require_classes(Counter(each for each in labels if each is not None), classes, rare)
    return classes, rare


def _require_classes(counts: Counter[Label], classes: list[Label], rare: dict[Label, int]) -> None:
    if not counts:
        raise InputError("No label is settled: each is empty or None. Give each prompt its class.")
    if len(counts) == 1:
        raise InputError(
            f"All {counts.total():,} labels are {listed(counts)}. A decision needs both outcomes."
        )
    if len(counts) > MOST_CLASSES:
        raise InputError(
            f"There are {len(counts):,} different labels, and a decision has at most "
            f"{MOST_CLASSES}. Name a column of classes, or sort these values into a few."
        )
    if len(classes) < 2 or 2 * sum(counts[label] for label in rare) > counts.total():
        label = min(rare, key=rare.__getitem__)
        raise InputError(
            f"The class {shortened(label)} has only {rare[label]} distinct prompts or groups, and "
            f"{FOLDS}-fold cross-validation needs at least {FOLDS}. Give more prompts."
        )
