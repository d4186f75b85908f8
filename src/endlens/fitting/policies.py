"""The operator's own topics: a linear head for each, on the mean features of a message's text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from endlens.errors import InputError
from endlens.fitting.passages import STEPS_PER_UNIT, Passage
from endlens.stats import Array

_FOLDS, _STRENGTH, _LONGEST = 5, 0.003, 64
_NEAREST_SHARE, _NEAREST_WEIGHT = 0.08, 36


def train_policies(passages: Sequence[Passage], names: Sequence[str]) -> dict[str, Tensor]:
    """Each is told from all the other short texts, the other policies' examples among them."""
    kept = [each for each in passages if each.example.policy or len(each.features) <= _LONGEST]
    texts = (each.features[: len(each.features) - each.closing] for each in kept)
    means = (torch.stack([text.float().mean(dim=0) for text in texts]) / STEPS_PER_UNIT).numpy()
    folds = np.array([each.example.group % _FOLDS for each in kept])
    heads, tensors = [], {}
    for number, name in enumerate(names):
        is_topic = np.array([each.example.policy == name for each in kept])
        if len(set(folds[is_topic])) < _FOLDS:
            raise InputError(f"The policy {name!r} needs at least {_FOLDS} examples.")
        held_out = [
            _head(means[~held], is_topic[~held]).decision_function(means[held & is_topic])
            for held in (folds == fold for fold in range(_FOLDS))
        ]
        tensors[f"held_out.policy {number}"] = torch.from_numpy(np.concatenate(held_out)).float()
        heads.append(_head(means, is_topic))
    for key, part in (("policy", "coef_"), ("policy_bias", "intercept_")):
        tensors[key] = torch.from_numpy(np.concatenate([getattr(h, part) for h in heads])).float()
    return tensors


def _head(means: Array, is_topic: Array) -> Any:
    """The other texts that are most like the examples weigh most. Otherwise the head would learn
    the examples' manner, which sets them apart more easily than their topic does."""
    from sklearn.linear_model import LogisticRegression

    centred = means - means.mean(axis=0)
    likeness = centred @ centred[is_topic].mean(axis=0)
    is_near = likeness >= np.quantile(likeness[~is_topic], 1 - _NEAREST_SHARE)
    weights = np.where(is_near, float(_NEAREST_WEIGHT), 1)
    weights[is_topic] = weights[~is_topic].sum() / is_topic.sum()
    head = LogisticRegression(C=_STRENGTH, max_iter=300)
    return head.fit(means, is_topic, weights / weights.mean())
