"""A stream of states boiled down to what a lens needs, and the least-squares map it starts from.

Every training position counts in the least-squares map. A bounded random sample is kept for
gradient steps; what doesn't fit in it is folded into second moments as it passes.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from endlens.errors import InputError
from endlens.identity import Identity

SAMPLE_BYTES = 1 << 30
_HELD_OUT_EVERY = 10
_HELD_OUT_ROWS = 2048
_FOLD_ROWS = 2048
_RIDGES = (1e-3, 1e-2, 1e-1, 1.0, 10.0)


@dataclass(frozen=True)
class Affine:
    """endpoint = h + h @ weight + bias"""

    weight: Tensor
    bias: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        return states + states @ self.weight + self.bias


@dataclass(frozen=True)
class Whitening:
    """The leading principal components of a layer's states, each scaled to unit variance."""

    center: Tensor
    matrix: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        return (states - self.center) @ self.matrix


class _Reservoir:
    def __init__(self, capacity: int, like: Tensor, random: np.random.Generator) -> None:
        self._rows = like.new_empty(capacity, *like.shape[1:])  # untouched pages cost nothing
        self._seen, self._random = 0, random

    @property
    def rows(self) -> Tensor:
        return self._rows[: self._seen]

    def offer(self, rows: Tensor) -> Tensor:
        """Keep a uniform sample of all the rows offered. Returns those that it let go."""
        room = max(len(self._rows) - self._seen, 0)
        self._rows[self._seen : self._seen + len(rows)] = rows[:room]
        let_go = rows[room:].clone()
        numbers = self._seen + room + np.arange(len(let_go))
        for i, slot in enumerate(self._random.integers(numbers + 1)):
            if slot < len(self._rows):
                let_go[i], self._rows[slot] = self._rows[slot], let_go[i].clone()
        self._seen += len(rows)
        return let_go


class Corpus:
    def __init__(
        self,
        flights: Iterable[Tensor],
        model: Identity,
        device: torch.device,
        seed: int,
        layers: Iterable[int] | None = None,
    ) -> None:
        self.model, self.device, self.seed = model, device, seed
        self.layers = list(range(model.depth) if layers is None else layers)
        self._frames: dict[int, _Frame] = {}
        self._moments: dict[int, Tensor] = {}
        self._maps: dict[int, Affine] = {}
        self._whitenings: dict[int, tuple[int, Whitening]] = {}
        random = np.random.default_rng(seed)
        spilled: list[Tensor] = []
        number = 0
        for number, flight in enumerate(flights):
            if number == 0:
                capacity = max(SAMPLE_BYTES // flight[0].nbytes, 256)
                self._sample = _Reservoir(capacity, flight, random)
                self._held_out = _Reservoir(min(_HELD_OUT_ROWS, capacity), flight, random)
            if number % _HELD_OUT_EVERY == 1:
                self._held_out.offer(flight)
            elif len(let_go := self._sample.offer(flight)):
                spilled.append(let_go)
                if sum(map(len, spilled)) >= _FOLD_ROWS:
                    self._fold(spilled)
        if number < 2:
            raise InputError("A lens needs at least 3 prompts or passages: one is held out.")
        if spilled:
            self._fold(spilled)

    @property
    def sample(self) -> Tensor:
        return self._sample.rows

    @property
    def held_out(self) -> Tensor:
        return self._held_out.rows

    def pairs(self, rows: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        """States and their endpoints, in float32 on the device."""
        return rows[:, layer].to(self.device).float(), rows[:, -1].to(self.device).float()

    def least_squares(self, layer: int) -> Affine:
        """Ridge regression toward the identity, its strength chosen on the held-out prompts."""
        if layer not in self._maps:
            self._maps[layer] = self._solve(layer)
            self._moments.pop(layer, None)
        return self._maps[layer]

    def whitening(self, layer: int, rank: int) -> Whitening:
        """Lenses that share a corpus share this too, since fewer components are a part of more."""
        if self._whitenings.get(layer, (0,))[0] < rank:
            self._whitenings[layer] = rank, self._whiten(layer, rank)
        known = self._whitenings[layer][1]
        return Whitening(known.center, known.matrix[:, :rank])

    def _whiten(self, layer: int, rank: int) -> Whitening:
        """A randomised SVD. Within the subspace found, the axes are exactly uncorrelated."""
        frame = self._frame(layer)
        inputs = frame.inputs(self.pairs(self.sample[:4096], layer)[0])[:, :-1]
        random = torch.Generator().manual_seed(self.seed)
        mixing = torch.randn(len(inputs), min(rank + 10, *inputs.shape), generator=random)
        subspace = torch.linalg.qr((inputs.T @ (inputs @ (inputs.T @ mixing.to(inputs)))).cpu()).Q
        within = (inputs @ subspace.to(inputs)).cpu()  # not every device has these decompositions
        variances, axes = torch.linalg.eigh(within.T @ within / len(inputs))
        scaled = (subspace @ axes / (variances + 0.05).sqrt()).flip(1)[:, :rank]
        return Whitening(frame.center, scaled.to(inputs) / frame.spread[:, None])

    def _frame(self, layer: int) -> "_Frame":
        if layer not in self._frames:
            self._frames[layer] = _Frame(*self.pairs(self.sample[:4096], layer))
        return self._frames[layer]

    def _fold(self, spilled: list[Tensor]) -> None:
        rows = torch.cat(spilled)
        spilled.clear()
        for layer in self.layers:
            self._moments[layer] = self._moments.get(layer, 0) + self._moments_of(rows, layer)

    def _moments_of(self, rows: Tensor, layer: int) -> Tensor:
        """X'[X, Y]"""
        inputs, targets = self._frame(layer).design(*self.pairs(rows, layer))
        return inputs.T @ torch.cat([inputs, targets], dim=1)

    def _solve(self, layer: int) -> Affine:
        frame, size = self._frame(layer), self.model.width + 1
        held_inputs, held_targets = frame.design(*self.pairs(self.held_out, layer))
        lift = None
        if len(self.sample) < size and layer not in self._moments:
            # With fewer rows than columns, the same solution comes from a smaller system.
            inputs, right = frame.design(*self.pairs(self.sample, layer))
            gram, lift, held_inputs = inputs @ inputs.T, inputs.T, held_inputs @ inputs.T
        else:
            moments = sum(self._moments_of(rows, layer) for rows in self.sample.split(8192))
            gram, right = (moments + self._moments.get(layer, 0)).tensor_split([size], dim=1)  # type: ignore[union-attr]
        unit = gram.trace() / size * torch.eye(len(gram), device=gram.device)
        best_error, best = float("inf"), gram
        for ridge in _RIDGES[::-1]:
            factor, failed = torch.linalg.cholesky_ex(gram + ridge * unit)
            predicted = torch.cholesky_solve(held_inputs.T, factor).T @ right
            error = float((predicted - held_targets).square().sum())
            if failed or error >= best_error:
                break
            best_error, best = error, factor
        solution = torch.cholesky_solve(right, best)
        return frame.affine(solution if lift is None else lift @ solution)


class _Frame:
    """Coordinates in which one layer's regression is well scaled.

    A few tokens, such as the first, have states a hundred times the usual size. They are weighted
    down to the usual size, or they alone would decide the map.
    """

    def __init__(self, states: Tensor, endpoints: Tensor) -> None:
        self._usual_norm = 2 * states.norm(dim=-1).median() + 1e-12
        usual = states.norm(dim=-1) <= self._usual_norm
        self.center = states[usual].mean(dim=0)
        self._shift = (endpoints - states)[usual].mean(dim=0)
        spread = states[usual].std(dim=0, correction=0)
        self.spread = spread + 0.1 * spread.mean() + 1e-4 * self._usual_norm / len(spread) ** 0.5

    def inputs(self, states: Tensor) -> Tensor:
        standard = (states - self.center) / self.spread
        return torch.cat([standard, torch.ones_like(standard[:, :1])], dim=1) * self.weights(states)

    def weights(self, states: Tensor) -> Tensor:
        return (self._usual_norm / states.norm(dim=-1, keepdim=True)).clamp_max(1)  # type: ignore[no-any-return]

    def design(self, states: Tensor, endpoints: Tensor) -> tuple[Tensor, Tensor]:
        return self.inputs(states), (endpoints - states - self._shift) * self.weights(states)

    def affine(self, solution: Tensor) -> Affine:
        weight = solution[:-1] / self.spread[:, None]
        return Affine(weight, solution[-1] + self._shift - self.center @ weight)
