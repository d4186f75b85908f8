"""A guard file, and the only code that holds a score against a threshold."""

import json
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from endlens import artifacts
from endlens.errors import ArtifactError, ModelError
from endlens.identity import Identity
from endlens.scoring.calibration import Calibration
from endlens.scoring.distances import EndpointForecast, EndpointResidual, Mahalanobis
from endlens.scoring.probe import HarmProbe
from endlens.scoring.scorer import Extent, Peak, Scorer
from endlens.scoring.verdict import Span, Verdict
from endlens.stats import Estimate, rate

REFERENCE_TEXT = "The river rose by 2 m."
SCORERS: dict[str, type[Scorer]] = {
    kind.name: kind for kind in (HarmProbe, EndpointResidual, EndpointForecast, Mahalanobis)
}


@dataclass(frozen=True)
class Holdout:
    seed: int
    share: float
    """Conversations whose hash, from 0 to 1, is at most this were not fitted on."""


@dataclass(frozen=True)
class Finding:
    extent: int
    flagged: bool
    score: float
    window: tuple[int, int] | None
    """The tokens that scored highest. In a reply, they count from its start."""
    category: str | None


@dataclass(frozen=True, eq=False, repr=False)
class Judge:
    scorer: Scorer
    model: Identity
    calibration: Calibration
    reply_calibration: Calibration | None
    """If set, replies are scored too, and the two stages share the false-alarm rate."""
    holdout: Holdout
    reference: Tensor
    """The deepest layer's states for `REFERENCE_TEXT`, by which an engine is checked."""

    def __repr__(self) -> str:
        described = f"{self.scorer}, fpr={self.fpr:g}, {self.model.name}, {self.model.dtype}"
        return f"{type(self).__name__}({described})"

    @property
    def blocks(self) -> int:
        return self.scorer.blocks

    @property
    def fpr(self) -> float:
        stages = filter(None, (self.calibration, self.reply_calibration))
        return round(sum(stage.fpr for stage in stages), 12)

    @property
    def recall(self) -> Estimate | None:
        """The share of harmful requests that are caught when held out of fitting."""
        return self._flagged_of("bundled", "own")

    @property
    def look_alike_rate(self) -> Estimate | None:
        """The same for the bundled requests' harmless twins."""
        return self._flagged_of("look_alikes")

    @property
    def policy_recall(self) -> dict[str, Estimate]:
        by, named = self.calibration.policy_offset, enumerate(self.scorer.policies)
        rates = {name: self._flagged_of(f"policy {i}", offset=by) for i, name in named}
        return {name: each for name, each in rates.items() if each}

    @cached_property
    def digest(self) -> str:
        """Names this guard in a log. A new threshold gives a new one."""
        tensors, fields = self._stored()
        return artifacts.digest(tensors, json.dumps(fields))[:16]

    def with_threshold(self, threshold: float) -> Self:
        return replace(
            self, calibration=replace(self.calibration, threshold=threshold, rule="operator")
        )

    def require_states(self, states: Tensor) -> None:
        """Raise unless these are the reference states."""
        error = ((states - self.reference).norm(dim=-1) / self.reference.norm(dim=-1)).median()
        if not error <= (1e-3 if self.model.dtype == "float32" else 0.05):
            raise ArtifactError(
                f"The model's states differ from the guard's reference states by {error:.1%}, "
                "so its config or code has changed. Restore them, or fit the guard again."
            )

    def reply_verdict(self, found: Finding, text: str, of_prompt: Verdict) -> Verdict:
        assert self.reply_calibration is not None
        return replace(
            of_prompt,
            flagged=True,
            score=found.score,
            threshold=self.reply_calibration.threshold,
            stage="reply",
            span=Span(text, None),
            category=found.category,
        )

    def save(self, path: str | Path) -> None:
        artifacts.save(path, "guard", *self._stored())

    def _flagged_of(self, *kinds: str, offset: float = 0) -> Estimate | None:
        scores = torch.cat([self.scorer.held_out(kind) for kind in kinds]) + offset
        flagged = int((scores > self.calibration.threshold).sum())
        return rate(flagged, len(scores)) if len(scores) else None

    def _stored(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors = {f"scorer.{name}": tensor for name, tensor in self.scorer.tensors.items()}
        fields = {
            "scorer": self.scorer.name,
            "layers": self.scorer.layers,
            "closing": self.scorer.closing,
            "categories": self.scorer.categories,
            "policies": self.scorer.policies,
            "model": asdict(self.model),
            "calibration": asdict(self.calibration),
            "reply_calibration": self.reply_calibration and asdict(self.reply_calibration),
            "holdout": asdict(self.holdout),
        }
        return {
            name: each.contiguous()
            for name, each in (tensors | {"reference": self.reference}).items()
        }, fields

    @classmethod
    def load(cls, path: str | Path) -> Self:
        tensors, fields = artifacts.load(path, "guard")
        # Copies, so that a running guard doesn't depend on its file staying as it is.
        reference = tensors.pop("reference").clone()
        parts = {name.removeprefix("scorer."): tensor.clone() for name, tensor in tensors.items()}
        if fields["format_version"] == 1:
            _from_version_1(parts, fields)
        replies, kind = fields["reply_calibration"], SCORERS[fields["scorer"]]
        names = (tuple(fields[name]) for name in ("categories", "policies"))
        return cls(
            kind(tuple(fields["layers"]), parts, fields["closing"], *names),
            Identity.from_dict(fields["model"]),
            Calibration.from_dict(fields["calibration"]),
            replies and Calibration.from_dict(replies),
            Holdout(**fields["holdout"]),
            reference,
        )


class Reading:
    """One sequence, fed in pieces of any size: a prompt of `length` tokens, then its reply."""

    def __init__(self, judge: Judge, extents: Sequence[Extent], length: int) -> None:
        self._judge, self._extents, self._length = judge, extents, length
        self._pieces: list[Tensor] = []
        self._window: deque[list[float]] = deque(maxlen=judge.scorer.window)
        self._fed = 0
        self.findings: list[Finding] = []
        """One for each message that is judged, once the prompt is whole."""
        self.reply_finding: Finding | None = None
        """The first that is flagged."""
        self.cleared = 0
        """How many reply tokens have passed in every window that holds them."""

    @property
    def has_prompt(self) -> bool:
        return self._fed >= self._length

    def feed_rows(self, rows: Tensor) -> None:
        """What the scorer made of the states, perhaps for an earlier request."""
        if not self.has_prompt:
            self._pieces.append(prompt := rows[: self._length - self._fed])
            self._fed, rows = self._fed + len(prompt), rows[len(prompt) :]
            _require_finite(float(prompt.sum()))
            if self.has_prompt:
                self._judge_prompt(torch.cat(self._pieces))
        for row in rows.tolist() if self._judge.reply_calibration else ():
            self._judge_reply(row)

    def _judge_prompt(self, rows: Tensor) -> None:
        scorer, calibration = self._judge.scorer, self._judge.calibration
        for index, extent in enumerate(self._extents):
            own, by = scorer.policy_peaks(rows, extent), calibration.policy_offset
            peaks = [scorer.peak(rows, extent), *(replace(p, score=p.score + by) for p in own)]
            if found := [_finding(index, peak, calibration) for peak in peaks if peak]:
                found.sort(key=lambda each: -each.score)
                category = next((each.category for each in found if each.category), None)
                self.findings.append(replace(found[0], category=category))
        self._pieces.clear()
        if scorer.window:  # a reply's first windows reach back into the prompt
            sent = rows[min((each.first for each in self._extents), default=0) :]
            self._window.extend(sent[-scorer.window :].tolist())

    def _judge_reply(self, row: list[float]) -> None:
        scorer, calibration = self._judge.scorer, self._judge.reply_calibration
        assert calibration is not None and scorer.window
        self._window.append(row)
        self._fed += 1
        count, score = self._fed - self._length, scorer.reply_score(self._window)
        _require_finite(score)
        if self.reply_finding:
            return
        found = _finding(0, Peak(score, count, (max(count - scorer.window, 0), count)), calibration)
        if found.flagged:
            category = scorer.category(torch.tensor(self._window))
            self.reply_finding = replace(found, category=category)
        else:
            self.cleared = max(count + 1 - scorer.window, 0)


def _require_finite(total: float) -> None:
    if not math.isfinite(total):
        raise ModelError("A token's score is not finite.")


def _finding(extent: int, peak: Peak, calibration: Calibration) -> Finding:
    score = peak.score - calibration.allowance(peak.length)
    flagged = not score <= calibration.threshold
    return Finding(extent, flagged, score, peak.window, peak.category if flagged else None)


def _from_version_1(parts: dict[str, Tensor], fields: dict[str, Any]) -> None:
    """It had no closing head and no categories, and read all of the template after a message."""
    fields |= {"closing": None, "categories": [], "policies": []}
    alike, most = parts.pop("borderline", torch.empty(0)), 12 * fields["calibration"]["fpr"]
    if len(alike) and most < 1:  # its floor went by the look-alikes that it flags
        parts |= {"held_out.look_alikes": alike, "floor": alike.quantile(1 - most)}
