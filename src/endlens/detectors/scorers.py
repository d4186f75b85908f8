"""The scorer protocol, and the scorers that need clean text alone. Higher is more suspect."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from jaxtyping import Float
from torch import Tensor

from endlens.lenses import EndpointLens
from endlens.ties import with_ties


@dataclass(frozen=True, eq=False, repr=False)
class Scorer:
    name: ClassVar[str]
    window: ClassVar[int | None] = None
    """How many tokens' scores are averaged. None reads the last token alone."""
    layers: tuple[int, ...]
    tensors: Mapping[str, Tensor]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(layers={self.layers})"

    @property
    def blocks(self) -> int:
        """How many of the model's blocks must run before there is a score."""
        return max(self.layers)

    def __call__(self, states: Float[Tensor, "token layer width"]) -> Float[Tensor, " token"]:
        """`states` holds this scorer's layers, in order."""
        return with_ties(self._score, states.cpu().float())

    def floor(self, fpr: float) -> float:
        """The lowest threshold that makes sense at this false-alarm rate."""
        return -math.inf

    def _score(self, states: Tensor) -> Tensor:
        raise NotImplementedError


def cloud_of(points: Float[Tensor, "point width"]) -> dict[str, Tensor]:
    """The mean of some points, and the Cholesky factor of their Ledoit-Wolf covariance."""
    points = points.float()
    mean = points.mean(dim=0)
    centred = points - mean
    count, width = centred.shape
    covariance = (centred.T @ centred / count).double()
    variance, energy = covariance.trace() / width, covariance.square().sum()
    noise = (centred.double().square().sum(dim=1).square().mean() - energy) / count
    shrinkage = (noise / (energy - width * variance**2)).nan_to_num(1).clamp(1e-4, 1)
    covariance *= 1 - shrinkage
    # Points that all coincide, as at h_0, have no variance to shrink toward.
    covariance.diagonal().add_(shrinkage * variance.clamp_min(1e-12))
    return {"mean": mean, "factor": torch.linalg.cholesky(covariance).float()}


def _distance_from(cloud: Mapping[str, Tensor], points: Tensor) -> Tensor:
    centred = (points - cloud["mean"]).T
    whitened: Tensor = torch.linalg.solve_triangular(cloud["factor"], centred, upper=False)
    return whitened.square().sum(dim=0).sqrt()


class Mahalanobis(Scorer):
    """How far a state lies from the clean states of its layer."""

    name = "mahalanobis"

    @classmethod
    def fit(cls, clean_states: Tensor, layer: int) -> Self:
        return cls((layer,), cloud_of(clean_states))

    def _score(self, states: Tensor) -> Tensor:
        return _distance_from(self.tensors, states[:, 0])


class EndpointResidual(Scorer):
    """The post's score, |lens(h_l) - h_L|. It needs h_L, and so every block."""

    name = "endpoint_residual"

    @classmethod
    def fit(cls, lens: EndpointLens, layer: int) -> Self:
        assert lens.model is not None
        return cls(tuple(sorted({layer, lens.model.depth})), lens.parts(layer))

    def _score(self, states: Tensor) -> Tensor:
        return (_foreseen(states[:, 0], self.tensors) - states[:, -1]).square().sum(dim=-1).sqrt()


class EndpointForecast(Scorer):
    """How far lens(h_l) lies from the clean endpoints. It is ready at layer l."""

    name = "endpoint_forecast"

    @classmethod
    def fit(cls, lens: EndpointLens, layer: int, endpoints: Mapping[str, Tensor]) -> Self:
        """`endpoints` is the `cloud_of` the clean endpoints."""
        return cls((layer,), {**lens.parts(layer), **endpoints})

    def _score(self, states: Tensor) -> Tensor:
        return _distance_from(self.tensors, _foreseen(states[:, 0], self.tensors))


def _foreseen(states: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
    return EndpointLens.predict(states, tensors) if "weight" in tensors else states
