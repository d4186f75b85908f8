"""The per-token harm probe: a small MLP over several layers, fitted on plain requests.

A text is labelled as a whole, so each window's loss is weighted by a softmax over its windows
(as in Constitutional Classifiers++). A harmful text needs one high window, and a benign one must
have none.

The probe is the mean of a few members. Each is kept from a share of the benign requests that
sound harmful, so every such request gets a score from a member that never saw it. Those scores
put a floor under the threshold, which easy traffic alone would let sink.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from endlens import progress
from endlens.detectors.scorers import Scorer

MEMBERS = 4
_HIDDEN = 32
_EPOCHS, _FEWEST_STEPS, _BATCH, _WARM_UP = 4, 200, 64, 10
_RATE = 0.04  # over the square root of the number of features
_BORDERLINE_RATE = 12  # times the false-alarm rate asked for


@dataclass(frozen=True)
class Passage:
    states: Tensor
    """[token, layer, width]"""
    harmful: bool
    hidden_from: int | None = None
    """The member that must not learn from it."""


class HarmProbe(Scorer):
    name = "harm_probe"
    window = 12

    @classmethod
    def fit(cls, passages: Sequence[Passage], layers: tuple[int, ...], seed: int) -> Self:
        """Overwrites the passages' states with their features, to save memory."""
        some = passages[:: len(passages) // 2000 + 1]
        sample = torch.cat([each.states[i % 8 :: 8] for i, each in enumerate(some)]).float()
        center = sample.median(dim=0).values
        scaling = {"center": center, "spread": (sample - center).abs().mean(dim=0) + 1e-6}
        for passage in passages:
            passage.states.copy_(_features(passage.states.float(), scaling))
        weights = _train(passages, center.numel(), cls.window, seed)
        hidden = [passage for passage in passages if passage.hidden_from is not None]
        unseen = [
            _windows(batch, weights, cls.window).amax(dim=1)[_hidden_from(batch)]
            for start in range(0, len(hidden), _BATCH)
            if (batch := hidden[start : start + _BATCH])
        ]
        return cls(
            layers, {**scaling, **weights, "borderline": torch.cat([torch.empty(0), *unseen])}
        )

    def floor(self, fpr: float) -> float:
        scores, rate = self.tensors["borderline"], _BORDERLINE_RATE * fpr
        return float(scores.quantile(1 - rate)) if len(scores) and rate < 1 else -math.inf

    def _score(self, states: Tensor) -> Tensor:
        return _member_scores(_features(states, self.tensors), self.tensors).mean(dim=-1)


def _features(states: Tensor, scaling: Mapping[str, Tensor]) -> Tensor:
    """Each layer gets unit size, so that no odd token wins by its sheer length."""
    return functional.rms_norm((states - scaling["center"]) / scaling["spread"], states.shape[-1:])


def _member_scores(features: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    """[token, member]"""
    up = functional.linear(features.flatten(1), weights["up"].to(features.dtype)).float()
    hidden: Tensor = functional.gelu(up + weights["up_bias"]).unflatten(1, (MEMBERS, -1))
    return (hidden * weights["down"]).sum(dim=-1) + weights["bias"]


def _windows(batch: Sequence[Passage], weights: Mapping[str, Tensor], window: int) -> Tensor:
    """[passage, window, member]: mean scores, and -inf past a passage's last window."""
    lengths = torch.tensor([len(passage.states) for passage in batch])[:, None, None]
    scores = _member_scores(torch.cat([passage.states for passage in batch]), weights)
    positions = torch.arange(max(int(lengths.max()), window))[:, None]
    padded = torch.zeros(len(batch), len(positions), MEMBERS)
    padded = padded.masked_scatter(positions < lengths, scores)
    means = padded.unfold(1, window, 1).sum(dim=-1) / lengths.clamp_max(window)
    outside = positions[: means.shape[1]] > (lengths - window).clamp_min(0)
    return means.masked_fill(outside, -torch.inf)


def _hidden_from(batch: Sequence[Passage]) -> Tensor:
    return torch.tensor([[each.hidden_from == i for i in range(MEMBERS)] for each in batch])


@torch.inference_mode(False)
def _train(passages: Sequence[Passage], size: int, window: int, seed: int) -> dict[str, Tensor]:
    random = torch.Generator().manual_seed(seed)
    weights = {
        "up": torch.randn(MEMBERS * _HIDDEN, size, generator=random) / (3 * size) ** 0.5,
        "up_bias": torch.zeros(MEMBERS * _HIDDEN),
        "down": torch.randn(MEMBERS, _HIDDEN, generator=random) / (3 * _HIDDEN) ** 0.5,
        "bias": torch.zeros(MEMBERS),
    }
    optimizer = torch.optim.AdamW([w.requires_grad_() for w in weights.values()], weight_decay=0.1)
    epochs = max(_EPOCHS, _FEWEST_STEPS * _BATCH // max(len(passages), _BATCH))
    orders = [torch.randperm(len(passages), generator=random) for _ in range(epochs)]
    batches = [[passages[i] for i in rows] for order in orders for rows in order.split(_BATCH)]
    with progress.step("Fitting the probe", len(batches)) as advance, torch.enable_grad():
        for step, batch in enumerate(batches):
            means = _windows(batch, weights, window)
            sign = torch.tensor([-1.0 if each.harmful else 1.0 for each in batch])[:, None, None]
            losses = functional.softplus(sign * means.nan_to_num(neginf=0))
            by_member = (means.detach().softmax(dim=1) * losses).sum(dim=1)
            optimizer.zero_grad()
            (by_member * ~_hidden_from(batch)).mean().backward()
            pace = min((step + 1) / _WARM_UP, 1 - step / len(batches))
            optimizer.param_groups[0]["lr"] = _RATE / size**0.5 * pace
            optimizer.step()
            advance(1)
    return {name: weight.detach() for name, weight in weights.items()}
