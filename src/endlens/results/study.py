"""A study, which is what results.json holds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import TypeAdapter, ValidationError

from endlens import artifacts
from endlens.errors import ArtifactError
from endlens.results import Result
from endlens.results.geometry import Chords, Closeness, Trajectories
from endlens.results.outcomes import DecisionGap, JailbreakAuc
from endlens.results.readings import Attention

Finding = Literal["holds", "does not hold", "can't tell"]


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

    @classmethod
    def load(cls, path: str | Path) -> Self:
        try:
            return TypeAdapter(cls).validate_python(artifacts.read_json(path, cls.kind))
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"]))
            raise ArtifactError(f"{path} has no valid {place!r}. Run the study again.") from error

    def to_dict(self) -> dict[str, Any]:
        return {**artifacts.header(self.kind), **super().to_dict()}
