"""Each prompt's out-of-fold scores, from which every AUC of a decision follows."""

import base64
import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from endlens import stats
from endlens.stats import Array

Label = bool | int | float | str


@dataclass(frozen=True)
class Packed:
    """An array in JSON's types, at a quarter of the size that digits would take."""

    shape: list[int]
    float32: str = field(repr=False)
    """Little-endian, in base64."""

    def __post_init__(self) -> None:
        if len(base64.b64decode(self.float32)) != 4 * math.prod(self.shape):
            raise ValueError("the values don't fill the shape")

    @classmethod
    def of(cls, values: Array) -> Self:
        return cls(list(values.shape), base64.b64encode(values.astype("<f4").tobytes()).decode())

    @property
    def array(self) -> Array:
        return np.frombuffer(base64.b64decode(self.float32), "<f4").reshape(self.shape)


def contrasts(labels: Array, classes: int) -> Array:
    """[contrast, row]: each class against the rest. Two classes make one, for the second."""
    return np.equal.outer(np.arange(classes)[classes == 2 :], labels)


@dataclass(frozen=True, repr=False)
class HeldOut:
    """The lists have an entry for each prompt that was used."""

    prompts: list[int]
    """Its place among those given."""
    digests: list[str]
    labels: list[int]
    """Its class's place in `classes`."""
    groups: list[int]
    folds: list[int]
    scores: dict[str, Packed]
    """For each reader, [layer, contrast, prompt]."""
    taught: list[str]
    """The readers that learned from the other folds' labels."""

    def auc(self, reader: str, weights: Array) -> Array:
        """[contrast, layer, draw], for `stats.resampling_weights`."""
        scores, labels = self.scores[reader].array, np.array(self.labels)
        members = contrasts(labels, int(labels.max()) + 1)
        return stats.held_out_auc(
            scores.swapaxes(0, 1), members, np.array(self.folds), weights, reader in self.taught
        )

    def table(self, classes: list[Label]) -> dict[str, Array]:
        """Columns, with a row for each prompt and layer."""
        layers = self.scores["probe"].shape[0]
        columns = {
            "prompt": np.repeat(self.prompts, layers),
            "layer": np.tile(np.arange(layers), len(self.prompts)),
            "label": np.repeat(np.array(classes)[self.labels], layers),
            "fold": np.repeat(self.folds, layers),
        }
        for reader, packed in self.scores.items():
            names = [f"{reader}:{each}" for each in classes] if len(classes) > 2 else [reader]
            columns |= zip(names, packed.array.transpose(1, 2, 0).reshape(len(names), -1).copy())  # noqa: B905
        return columns
