"""The experiments, composed: the post's study of a model, and the evaluation of a guard."""

from endlens.study.evaluation import Evaluation, evaluate
from endlens.study.study import Study, run_study

__all__ = ["Evaluation", "Study", "evaluate", "run_study"]
