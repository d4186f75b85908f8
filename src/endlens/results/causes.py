"""What happens to the output when a state is changed."""

from dataclasses import dataclass, field

from endlens.results import Result
from endlens.results.held_out import Label, Packed
from endlens.stats import Band, Estimate


@dataclass(frozen=True)
class Pair:
    source: list[str]
    target: list[str]
    """Each prompt's last tokens, as many as the map has positions, or all that it has."""
    answers: list[str]
    """The two tokens whose logits are compared: the source's first."""
    source_margin: float
    target_margin: float
    """The first answer's logit minus the second's, with no patch."""


@dataclass(frozen=True)
class PatchingMap(Result):
    """An effect is the share of the way from the target's margin to the source's."""

    kind = "patching_map"
    notes: list[str]
    pairs: list[Pair]
    positions: list[int]
    """From the prompts' ends: the last token is -1."""
    effect: dict[str, list[list[float]]] = field(repr=False)
    """For "stream", "mixer" and "mlp": [layer, position], as a mean over the pairs. A sublayer's
    layer is the one that its block makes, so its layer 0 is all zeros."""
    effect_interval: dict[str, list[Band]] | None = field(repr=False)
    """By layer, from a bootstrap of the pairs. None for fewer than five."""
    by_pair: dict[str, Packed] = field(repr=False)
    """[pair, layer, position]"""
    mixers: list[str] = field(repr=False)


@dataclass(frozen=True)
class DirectionResponse(Result):
    """The change in the read-out's log-odds of a class, as a mean over prompts, for each step."""

    kind = "direction_response"
    layer: int
    toward: Label
    prompts: int
    steps: list[float]
    """In the probe's own scores, on which two classes lie about 2 apart."""
    step_share: float
    """The length of a step of 1, over that of the mean state."""
    along_probe: list[float]
    along_probe_interval: Band | None
    """None for fewer than five prompts, as is the slope's."""
    along_random: list[list[float]]
    """[direction, step], for steps of the same lengths."""
    slope: float
    slope_interval: Estimate | None
    random_slopes: list[float]
