"""The result of a study, and its verdicts on the post's claims."""

from dataclasses import dataclass
from typing import Any, Literal

from endlens.results import Result
from endlens.results.geometry import Chords, Closeness, Trajectories
from endlens.results.outcomes import DecisionGap, JailbreakAuc
from endlens.results.readings import Attention

Finding = Literal["holds", "does not hold", "can't tell", "refuses too little"]


@dataclass(frozen=True)
class Claim:
    section: str
    claim: str
    post: str
    """The post's figure, on Qwen3.5-2B."""
    measured: str
    """With 95% intervals in brackets, or why there is no figure."""
    verdict: Finding


@dataclass(frozen=True)
class Study(Result):
    """A section that could not be computed is None, and `skipped` says why."""

    kind = "results"
    model: dict[str, Any]
    seed: int
    counts: dict[str, int]
    sources: dict[str, str]
    """Where each prompt set came from."""
    wrappers: dict[str, str]
    versions: dict[str, str]
    seconds: dict[str, float]
    claims: list[Claim]
    chords: Chords | None
    attention: Attention
    trajectories: Trajectories | None
    closeness: Closeness | None
    refusal: DecisionGap | None
    jailbreak: JailbreakAuc | None
    skipped: dict[str, str]
    answer: DecisionGap | None = None
    """A yes/no question, which even a small model decides."""
    strict_jailbreak: JailbreakAuc | None = None
    """Of only the goals that the model refuses when they are asked plainly."""
