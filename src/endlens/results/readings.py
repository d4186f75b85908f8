"""What lenses and attention read."""

from dataclasses import dataclass, field
from typing import Literal

from endlens.results import Result
from endlens.results.held_out import Label

Colour = Literal["probability", "rank", "kl", "entropy"]


@dataclass(frozen=True)
class Guess:
    token: str
    probability: float


@dataclass(frozen=True)
class LensView:
    top: list[list[Guess]]
    """[layer, rank], at the last position."""
    grid: list[list[Guess]]
    """[layer, position]: the top token after each of `Inspection.tokens`."""
    settles_at: int
    """The first layer from which the top token stays the model's answer."""
    measures: dict[str, list[list[int | float]]] = field(default_factory=dict, repr=False)
    """[layer, position]: the "rank" of the followed token, from 1; and in nats, the "kl" from the
    last layer's distribution, and the "entropy"."""


@dataclass(frozen=True)
class ProbeReading:
    layer: int
    classes: list[Label]
    tokens: list[str]
    """The last tokens of the prompt, and then those of the reply."""
    reply_start: int
    scores: list[list[float]]
    """[class, token], or one row that rises toward the second of two classes."""


@dataclass(frozen=True)
class Inspection(Result):
    kind = "inspection"
    model: str
    prompt: str
    tokens: list[str]
    """The last tokens of the prompt, as many as were asked for."""
    prompt_tokens: int
    answer: str
    chord: list[float]
    lenses: dict[str, LensView]
    mixers: list[str]
    colour: Colour = "probability"
    """What the map is coloured by. A copy with another value draws that, with no model."""
    followed: str = ""
    """The token whose rank is given."""
    probe: ProbeReading | None = None


@dataclass(frozen=True)
class Attention(Result):
    kind = "attention"
    prompt: str
    tokens: list[str]
    layers: list[int]
    """Those with a softmax mixer."""
    weights: list[list[float]]
    """[layer, token]: what the last position read, averaged over heads."""
    matrices: list[list[list[float]]] | None = field(default=None, repr=False)
    """[layer, reading token, token read], among the last 32 tokens. None in older results."""


@dataclass(frozen=True)
class LensQuality(Result):
    """Means over positions, by layer."""

    kind = "lens_quality"
    lens: str
    positions: int
    kl: list[float]
    """From the final distribution to the lens's, in nats."""
    top1: list[float]
    endpoint_error: list[float]
    """|lens(h) - h_L| / |h_L|"""
    mixers: list[str]
