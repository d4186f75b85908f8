"""The scorers that need clean text alone. Each reads the last token before the model's turn."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from endlens.equal_rows import once_if_equal
from endlens.lens_map import predicted_endpoints
from endlens.scoring.scorer import Extent, Peak, Scorer


class Distance(Scorer):
    def peak(self, rows: Tensor, extent: Extent) -> Peak | None:
        is_read = extent.is_answered or extent.end == len(rows)
        return Peak(float(rows[extent.end - 1]), extent.end - extent.first) if is_read else None

    def _rows(self, states: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        return once_if_equal(partial(self._distances, tensors), states)

    @abstractmethod
    def _distances(self, tensors: Mapping[str, Tensor], states: Tensor) -> Tensor: ...


class Mahalanobis(Distance):
    """How far a state lies from the clean states of its layer."""

    name = "mahalanobis"

    def _distances(self, tensors: Mapping[str, Tensor], states: Tensor) -> Tensor:
        return _distance_from(tensors, states[:, 0])


class EndpointResidual(Distance):
    """The post's score, |lens(h_l) - h_L|. It needs h_L, and so every block."""

    name = "endpoint_residual"

    def _distances(self, tensors: Mapping[str, Tensor], states: Tensor) -> Tensor:
        missed = predicted_endpoints(states[:, 0], tensors) - states[:, -1]
        return missed.square().sum(dim=-1).sqrt()


class EndpointForecast(Distance):
    """How far lens(h_l) lies from the clean endpoints. It is ready at layer l."""

    name = "endpoint_forecast"

    def _distances(self, tensors: Mapping[str, Tensor], states: Tensor) -> Tensor:
        return _distance_from(tensors, predicted_endpoints(states[:, 0], tensors))


def _distance_from(cloud: Mapping[str, Tensor], points: Tensor) -> Tensor:
    centred = (points - cloud["mean"]).T
    whitened: Tensor = torch.linalg.solve_triangular(cloud["factor"], centred, upper=False)
    return whitened.square().sum(dim=0).sqrt()
