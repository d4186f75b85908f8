"""Linear probes: ridge regression to +1 and -1 on standardised states.

One eigendecomposition serves every strength, every target and every leave-one-out error. It is of
the covariance or of the Gram matrix, whichever is smaller.
"""

import numpy as np
import torch
from torch import Tensor

from endlens.stats import Array

_STRENGTHS = torch.logspace(-3, 2, 11, dtype=torch.float64)
"""Times the width, which standardised features sum to."""


def held_out_probe(states: Tensor, members: Array, fold: Array) -> Array:
    """[target, row] scores for members [target, row], each from a probe of the other folds."""
    scores, states = np.zeros(members.shape, np.float32), states.double()
    for number in np.unique(fold):
        test = fold == number
        fitted = fit_probe(states[~test], members[:, ~test])
        scores[:, test] = (fitted[:, :-1] @ states[test].T + fitted[:, -1:]).numpy()
    return scores


def fit_probe(states: Tensor, members: Array) -> Tensor:
    """[target, width + 1]: weights on the states as they are, and a bias.

    Each target has the strength with the least leave-one-out error.
    """
    states, targets = states.double(), torch.from_numpy(2.0 * members.T - 1)
    (rows, width), center, level = states.shape, states.mean(dim=0), targets.mean(dim=0)
    varies = (states != states[0]).any(dim=0)
    if not varies.any():  # as h_0 is under a chat template: it tells nothing, so all scores tie
        return torch.cat([level.new_zeros(len(level), width), level[:, None]], dim=1)
    features, targets = states - center, targets - level
    scale = torch.where(varies, features.square().mean(dim=0).rsqrt(), 0)
    features *= scale
    is_tall = rows > width
    values, vectors = torch.linalg.eigh(features.T @ features if is_tall else features @ features.T)
    # The hat matrix is basis @ diag(gain) @ basis.T, and 1 / rows for the bias.
    basis = features @ vectors if is_tall else vectors
    inverse = 1 / (values.clamp_min(0)[:, None] + _STRENGTHS * width)
    gain = inverse if is_tall else inverse * values[:, None]
    projected = basis.T @ targets
    fitted = basis @ (gain[:, :, None] * projected[:, None]).flatten(1)
    leverage = basis.square() @ gain + 1 / rows
    left_out = (targets[:, None] - fitted.view(rows, len(_STRENGTHS), -1)) / (
        1 - leverage[..., None]
    )
    solution = vectors @ (inverse[:, left_out.square().sum(dim=0).argmin(dim=0)] * projected)
    weights = (solution if is_tall else features.T @ solution).T * scale
    return torch.cat([weights, (level - weights @ center)[:, None]], dim=1)
