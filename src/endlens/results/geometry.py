"""The shape of flights."""

from dataclasses import dataclass

from endlens.results import Result
from endlens.stats import Estimate

Paths = list[list[list[float]]]
"""[prompt, layer, 3]"""


@dataclass(frozen=True)
class BySublayer:
    mixer: float
    mlp: float


@dataclass(frozen=True)
class ByBlock:
    mixer: list[float]
    mlp: list[float]


@dataclass(frozen=True)
class Ordering:
    """Progress per unit of step length, under one way of averaging."""

    mixer: Estimate
    mlp: Estimate
    difference: Estimate
    """Mixer minus MLP. The post says that it is positive."""


@dataclass(frozen=True)
class Chords(Result):
    """Means over prompts. A sublayer's progress is how much it shortens the chord."""

    kind = "chords"
    prompts: int
    mixers: list[str]
    parallel_blocks: bool
    """If set, the midpoint is defined as a block's input plus its mixer's output."""
    total: BySublayer
    per_unit: BySublayer
    """Total progress over total step length."""
    per_unit_by_mixer: dict[str, Estimate]
    by_layer: ByBlock
    left: list[float]
    """The chord at h_0, then after each mixer and each MLP."""
    orderings: dict[str, Ordering]


@dataclass(frozen=True)
class Closeness(Result):
    """Mean distance between two prompts' unit-normalised states, in the full space, h_1 to h_L."""

    kind = "closeness"
    relations: list[str]
    within: Estimate
    between: Estimate
    ratio: Estimate
    """Within over between. Below 1, prompts of one relation run together."""
    within_by_layer: list[float]
    between_by_layer: list[float]
    mixers: list[str]


@dataclass(frozen=True)
class Trajectories(Result):
    kind = "trajectories"
    prompts: list[str]
    mixers: list[str]
    pca: Paths
    variance_explained: list[float]
    umap: Paths | None
    """None without the `umap` extra. It is not metric."""
    top_tokens: list[list[str]] | None
    """[prompt, layer], by the logit lens. None without the model."""
