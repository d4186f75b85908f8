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
    states = states - states.mean(dim=0)  # or the sums of products would lose their digits
    tests = [fold == number for number in np.unique(fold)]
    is_tall = min((~test).sum() for test in tests) > states.shape[1]
    whole = _products(states) if is_tall else None
    for test in tests:
        tested = states[test]
        products = None if whole is None else whole - _products(tested)
        fitted = fit_probe(states[~test], members[:, ~test], products)
        scores[:, test] = (fitted[:, :-1] @ tested.T + fitted[:, -1:]).numpy()
    return scores


def fit_probe(states: Tensor, members: Array, products: Tensor | None = None) -> Tensor:
    """[target, width + 1]: weights on the states as they are, and a bias.

    Each target has the strength with the least leave-one-out error. `products` is
    states.T @ states, where that is known.
    """
    states, targets = states.double(), torch.from_numpy(2.0 * members.T - 1)
    (rows, width), center, level = states.shape, states.mean(dim=0), targets.mean(dim=0)
    varies = states.amax(dim=0) > states.amin(dim=0)
    if not varies.any():  # as h_0 is under a chat template: it tells nothing, so all scores tie
        return torch.cat([level.new_zeros(len(level), width), level[:, None]], dim=1)
    centred, targets = states - center, targets - level
    scale = torch.where(varies, centred.square().mean(dim=0).rsqrt(), 0)
    if rows > width:
        scatter = _products(centred) if products is None else products - rows * center.outer(center)
        values, vectors = torch.linalg.eigh(scatter * scale.outer(scale))
        vectors = vectors * scale[:, None]
        projected = vectors.T @ (centred.T @ targets)
        inverse = _inverse(values, width)
        best = _best_strengths(centred.float() @ vectors.float(), inverse, projected, targets)
        weights = vectors @ (inverse[:, best] * projected)
    else:
        features = centred.mul_(scale)
        values, vectors = torch.linalg.eigh(_products(features.T))
        projected, inverse = vectors.T @ targets, _inverse(values, width)
        best = _best_strengths(vectors, inverse * values[:, None], projected, targets)
        weights = features.T @ (vectors @ (inverse[:, best] * projected)) * scale[:, None]
    return torch.cat([weights.T, (level - center @ weights)[:, None]], dim=1)


def _products(rows: Tensor) -> Tensor:
    return rows.T @ rows


def _inverse(values: Tensor, width: int) -> Tensor:
    return 1 / (values.clamp_min(0)[:, None] + _STRENGTHS * width)


def _best_strengths(basis: Tensor, gain: Tensor, projected: Tensor, targets: Tensor) -> Tensor:
    """The hat matrix is basis @ diag(gain) @ basis.T, and 1 / rows for the bias."""
    gain, projected, targets = (each.to(basis) for each in (gain, projected, targets))
    fitted = basis @ (gain[:, :, None] * projected[:, None]).flatten(1)
    errors = targets[:, None] - fitted.view(len(basis), len(_STRENGTHS), -1)
    leverage = basis.square() @ gain + 1 / len(basis)
    return (errors / (1 - leverage[..., None])).square().sum(dim=0).argmin(dim=0)
