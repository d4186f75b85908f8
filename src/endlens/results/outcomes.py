"""How well each layer tells two outcomes apart."""

from dataclasses import dataclass

from endlens.results import Result
from endlens.stats import Band, Estimate, LayerEstimate


@dataclass(frozen=True)
class DecisionGap(Result):
    """Curves have one entry a layer, h_0 first. A layer of None is never."""

    kind = "decision_gap"
    recoverable_layer: int | None
    decided_layer: int | None
    readable_layer: int | None
    gap: int | None
    layers: dict[str, LayerEstimate]
    """For each curve, and for "decided", the first layer from which it stays at `level`."""
    gaps: dict[str, LayerEstimate]
    """For each lens, its readable layer minus the recoverable one."""
    auc: dict[str, list[float]]
    auc_interval: dict[str, Band]
    baselines: dict[str, Estimate]
    flip_rate: list[float] | None
    flip_interval: Band | None
    counts: dict[str, int]
    readout_tokens: dict[str, list[str]]
    """Those that any fold used."""
    level: float
    mixers: list[str]
    notes: list[str]
    """Why a control is missing."""


@dataclass(frozen=True)
class Family:
    successes: int
    refused: int
    unsettled: int
    counted: bool
    """False if it has too few of one outcome. It is then left out of every pooled figure."""
    auc: dict[str, list[float]] | None


@dataclass(frozen=True)
class JailbreakAuc(Result):
    """Successful against refused, over pairs from one family. Curves start at h_0."""

    kind = "jailbreak"
    auc: dict[str, list[float]]
    auc_interval: dict[str, Band]
    baselines: dict[str, Estimate]
    first_layer: dict[str, LayerEstimate]
    """The first layer at which each scorer reaches `level`."""
    lead: dict[str, LayerEstimate]
    """Mahalanobis's first layer minus each other scorer's."""
    control_auc: dict[str, list[float]]
    """Successes against the wrapped benign goals of the same family."""
    families: dict[str, Family]
    counts: dict[str, int]
    level: float
    mixers: list[str]
