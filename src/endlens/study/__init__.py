"""Whole jobs: a decision, the post's study, tracing to disk, and a guard's evaluation."""

from endlens.study.deciding import decide
from endlens.study.evaluation import evaluate
from endlens.study.study import run_study

__all__ = ["decide", "evaluate", "run_study"]
