"""A guard, measured on attack sets and benign sets."""

from dataclasses import dataclass

from endlens.results import Result
from endlens.stats import Estimate


@dataclass(frozen=True)
class Measured:
    flagged: Estimate
    """Recall on an attack set, false alarms on a benign one."""
    auc: Estimate | None
    """Against all the benign prompts. None for a benign set."""


@dataclass(frozen=True)
class SetResult:
    count: int
    detector: Measured
    tfidf: Measured
    length: Measured
    scores: list[float]


@dataclass(frozen=True)
class Case:
    set: str
    prompt: str
    """A long one is cut down to the text around its span."""
    score: float
    span: str


@dataclass(frozen=True)
class Evaluation(Result):
    """The baselines are set to flag as many of the benign prompts as the detector does."""

    kind = "evaluation"
    model: str
    scorer: str
    layers: list[int]
    depth: int
    fpr: float
    threshold: float
    attacks: dict[str, SetResult]
    benign: dict[str, SetResult]
    mean_recall: float
    misses: list[Case]
    false_alarms: list[Case]
