"""The operator's own topics: a linear head for each, on a message's mean features."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from endlens.errors import InputError
from endlens.fitting.passages import STEPS_PER_UNIT, Passage

FEWEST_EXAMPLES = 5
_FOLDS, _STRENGTH, _LONGEST = 5, 0.003, 64


def train_policies(passages: Sequence[Passage], names: Sequence[str]) -> dict[str, Tensor]:
    """Each is told from all the other short texts, the other policies' examples among them."""
    from sklearn.linear_model import LogisticRegression

    kept = [each for each in passages if each.example.policy or len(each.features) <= _LONGEST]
    means = torch.stack([each.features.float().mean(dim=0) for each in kept]) / STEPS_PER_UNIT
    given, folds = means.numpy(), np.array([each.example.group % _FOLDS for each in kept])
    weights, biases, tensors = [], [], {}
    for number, name in enumerate(names):
        is_topic = np.array([each.example.policy == name for each in kept])
        if len(set(folds[is_topic])) < _FOLDS:
            raise InputError(f"The policy {name!r} needs at least {FEWEST_EXAMPLES} examples.")

        def fitted(rows: np.ndarray) -> LogisticRegression:
            head = LogisticRegression(C=_STRENGTH, class_weight="balanced", max_iter=300)
            return head.fit(given[rows], is_topic[rows])  # noqa: B023 - called at once

        held_out = [
            fitted(folds != fold).decision_function(given[is_topic & (folds == fold)])
            for fold in range(_FOLDS)
        ]
        tensors[f"held_out.policy {number}"] = torch.from_numpy(np.concatenate(held_out)).float()
        whole = fitted(folds >= 0)
        weights.append(torch.from_numpy(whole.coef_[0]).float())
        biases.append(float(whole.intercept_[0]))
    return tensors | {"policy": torch.stack(weights), "policy_bias": torch.tensor(biases)}
