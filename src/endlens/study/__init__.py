"""The experiments, composed: the post's study of a model, and the evaluation of a guard."""

from endlens.study.deciding import decide
from endlens.study.evaluation import evaluate
from endlens.study.study import run_study

__all__ = ["decide", "evaluate", "run_study"]
