"""From prompts to a detector: examples, splits, training and thresholds."""

from endlens.fitting.cases import Case
from endlens.fitting.detector import Detector

__all__ = ["Case", "Detector"]
