"""Cross-validated linear probes."""

import numpy as np
from torch import Tensor

from endlens.stats import Array

_STRENGTHS = np.logspace(-3, 2, 11)  # times the width, which standardised features sum to


def held_out_probe(states: Tensor, labels: Array, fold: Array) -> Array:
    """[task, layer, row] scores for labels [task, row], each from a probe of the other folds.

    The probe is a ridge classifier. Its scaling and its strength, chosen by leave-one-out error,
    come from the training folds alone.
    """
    from sklearn.linear_model import RidgeCV
    from sklearn.preprocessing import StandardScaler

    scores = np.zeros((len(labels), states.shape[1], len(states)))
    for layer, column in enumerate(states.unbind(1)):
        features = column.double().numpy()
        for number in np.unique(fold):
            train, test = fold != number, fold == number
            if not np.ptp(features[train], axis=0).any():
                continue  # as h_0 is under a chat template: it tells nothing, so all scores tie
            scale = StandardScaler().fit(features[train]).transform
            probe = RidgeCV(_STRENGTHS * features.shape[1], alpha_per_target=len(labels) > 1)
            probe.fit(scale(features[train]), labels[:, train].T.astype(float))
            scores[:, layer, test] = probe.predict(scale(features[test])).reshape(-1, len(labels)).T
    return scores
