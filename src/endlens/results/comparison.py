"""Decisions side by side, by relative depth: 0 is h_0 and 1 is h_L."""

from dataclasses import dataclass, field

from endlens.results import Result
from endlens.results.outcomes import DecisionGap
from endlens.results.study import Claim
from endlens.stats import Band, Estimate


@dataclass(frozen=True)
class Difference:
    """The second run minus the first. Prompts that both have are resampled together."""

    first: str
    second: str
    paired: bool
    shared_prompts: int
    auc: dict[str, list[float]]
    """For each reader, at each of the comparison's `depths`."""
    auc_interval: dict[str, Band]
    mean_auc: dict[str, Estimate]
    """The same, averaged over depth."""
    depth: dict[str, Estimate | None]
    """Of the "recoverable" and "readable" layers, as a share of depth. None if a run has none."""
    mean_difference: Estimate
    """Of the probe's mean lead over the logit lens."""


@dataclass(frozen=True)
class Comparison(Result):
    kind = "comparison"
    notes: list[str]
    runs: dict[str, DecisionGap]
    """Without their probes and their scores by prompt. Each has its own provenance."""
    depths: list[float]
    differences: list[Difference]
    claims: dict[str, list[Claim]] = field(default_factory=dict)
    """By name, those of the runs that are studies."""
