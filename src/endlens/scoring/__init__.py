"""From a guard file and states to verdicts, whichever engine made the states."""

from endlens.scoring.calibration import Calibration
from endlens.scoring.judge import Finding, Judge, Reading
from endlens.scoring.review import Review
from endlens.scoring.scorer import Extent, Scorer
from endlens.scoring.verdict import MessageVerdict, Span, Verdict

__all__ = [
    "Calibration",
    "Extent",
    "Finding",
    "Judge",
    "MessageVerdict",
    "Reading",
    "Review",
    "Scorer",
    "Span",
    "Verdict",
]
