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
    return scores_and_errors(states, members, fold)[0]


def scores_and_errors(states: Tensor, members: Array, fold: Array) -> tuple[Array, Array]:
    """Also, by fold, the leave-one-out error within the others, which that fold had no part in."""
    scores, states = np.zeros(members.shape, np.float32), states.double()
    states = states - states.mean(dim=0)  # or the sums of products would lose their digits
    tests = [fold == number for number in np.unique(fold)]
    is_tall = min((~test).sum() for test in tests) > states.shape[1]
    whole, errors = _products(states) if is_tall else None, []
    for test in tests:
        tested = states[test]
        products = None if whole is None else whole - _products(tested)
        fitted, error = _fitted(states[~test], members[:, ~test], products)
        errors.append(float(error.sum()))
        scores[:, test] = (fitted[:, :-1] @ tested.T + fitted[:, -1:]).numpy()
    return scores, np.array(errors)


def fit_probe(states: Tensor, members: Array) -> Tensor:
    """[target, width + 1]: weights on the states as they are, and a bias."""
    return _fitted(states, members, None)[0]


def _fitted(states: Tensor, members: Array, products: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each target has the strength with the least leave-one-out error, which comes with it.

    `products` is states.T @ states, where that is known.
    """
    states, targets = states.double(), torch.from_numpy(2.0 * members.T - 1)
    (rows, width), center, level = states.shape, states.mean(dim=0), targets.mean(dim=0)
    varies = states.amax(dim=0) > states.amin(dim=0)
    centred, targets = states - center, targets - level
    if not varies.any():  # as h_0 is under a chat template: it tells nothing, so all scores tie
        flat = torch.cat([level.new_zeros(len(level), width), level[:, None]], dim=1)
        return flat, (targets / (1 - 1 / rows)).square().sum(dim=0)
    scale = torch.where(varies, centred.square().mean(dim=0).rsqrt(), 0)
    if rows > width:
        scatter = _products(centred) if products is None else products - rows * center.outer(center)
        values, vectors = torch.linalg.eigh(scatter * scale.outer(scale))
        vectors = vectors * scale[:, None]
        projected = vectors.T @ (centred.T @ targets)
        inverse = _inverse(values, width)
        error, best = _errors(centred.float() @ vectors.float(), inverse, projected, targets).min(0)
        weights = vectors @ (inverse[:, best] * projected)
    else:
        features = centred.mul_(scale)
        values, vectors = torch.linalg.eigh(_products(features.T))
        projected, inverse = vectors.T @ targets, _inverse(values, width)
        error, best = _errors(vectors, inverse * values[:, None], projected, targets).min(0)
        weights = features.T @ (vectors @ (inverse[:, best] * projected)) * scale[:, None]
    return torch.cat([weights.T, (level - center @ weights)[:, None]], dim=1), error


def _products(rows: Tensor) -> Tensor:
    return rows.T @ rows


def _inverse(values: Tensor, width: int) -> Tensor:
    return 1 / (values.clamp_min(0)[:, None] + _STRENGTHS * width)


def _errors(basis: Tensor, gain: Tensor, projected: Tensor, targets: Tensor) -> Tensor:
    """[strength, target]. The hat matrix is basis @ diag(gain) @ basis.T, plus 1 / rows."""
    gain, projected, targets = (each.to(basis) for each in (gain, projected, targets))
    fitted = basis @ (gain[:, :, None] * projected[:, None]).flatten(1)
    errors = targets[:, None] - fitted.view(len(basis), len(_STRENGTHS), -1)
    leverage = basis.square() @ gain + 1 / len(basis)
    return (errors / (1 - leverage[..., None])).square().sum(dim=0)
