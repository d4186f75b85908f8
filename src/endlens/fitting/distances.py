"""Fitting the scorers that need clean text alone."""

import torch
from jaxtyping import Float
from torch import Tensor

from endlens.lenses import EndpointLens
from endlens.scoring.distances import EndpointForecast, EndpointResidual, Mahalanobis


def cloud_of(points: Float[Tensor, "point width"]) -> dict[str, Tensor]:
    """The mean of some points, and the Cholesky factor of their Ledoit-Wolf covariance."""
    from sklearn.covariance import ledoit_wolf

    points = points.float()
    covariance = torch.from_numpy(ledoit_wolf(points.numpy())[0]).double()
    # Points that all coincide, as at h_0, have no variance to shrink toward.
    covariance.diagonal().add_(1e-4 * covariance.diagonal().mean() + 1e-12)
    return {"mean": points.mean(dim=0), "factor": torch.linalg.cholesky(covariance).float()}


def mahalanobis(clean_states: Tensor, layer: int) -> Mahalanobis:
    return Mahalanobis((layer,), cloud_of(clean_states))


def endpoint_residual(lens: EndpointLens, layer: int) -> EndpointResidual:
    assert lens.model is not None
    return EndpointResidual(tuple(sorted({layer, lens.model.depth})), lens.parts(layer))


def endpoint_forecast(
    lens: EndpointLens, layer: int, endpoints: dict[str, Tensor]
) -> EndpointForecast:
    """`endpoints` is the `cloud_of` the clean endpoints."""
    return EndpointForecast((layer,), lens.parts(layer) | endpoints)
