"""Scorers, their calibration, and the detector that holds both."""

from endlens.detectors.detector import Detector

__all__ = ["Detector"]
