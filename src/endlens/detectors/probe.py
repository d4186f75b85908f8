"""The per-token harm probe: a linear read of several layers, fitted on plain requests.

A text is labelled as a whole, so each window's loss is weighted by a softmax over its windows
(as in Constitutional Classifiers++, arXiv 2601.04603). A harmful text needs one high window, and
a benign one must have none.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from endlens import progress
from endlens.detectors.scorers import Scorer

_EPOCHS, _BATCH, _RATE, _DECAY = 6, 64, 1e-3, 0.1


@dataclass(frozen=True)
class Passage:
    states: Tensor
    """[token, layer, width]"""
    harmful: bool


class HarmProbe(Scorer):
    name = "harm_probe"
    window = 8

    @classmethod
    def fit(cls, passages: Sequence[Passage], layers: tuple[int, ...], seed: int) -> Self:
        """Overwrites the passages' states."""
        sample = torch.cat(
            [p.states[i % 8 :: 8] for i, p in enumerate(passages[:: len(passages) // 2000 + 1])]
        ).float()
        center = sample.median(dim=0).values
        spread = (sample - center).abs().mean(dim=0) + 1e-6
        for passage in passages:
            passage.states.copy_(_features(passage.states.float(), center, spread))
        weight = torch.zeros(center.numel(), requires_grad=True)
        bias = torch.zeros((), requires_grad=True)
        optimizer = torch.optim.AdamW([weight, bias], _RATE, weight_decay=_DECAY)
        random = torch.Generator().manual_seed(seed)
        orders = [torch.randperm(len(passages), generator=random) for _ in range(_EPOCHS)]
        batches = [batch.tolist() for order in orders for batch in order.split(_BATCH)]
        with progress.step("Fitting the probe", len(batches)) as advance, torch.enable_grad():
            for step, batch in enumerate(batches):
                optimizer.param_groups[0]["lr"] = _RATE * min(
                    (step + 1) / 10, 1 - step / len(batches)
                )
                optimizer.zero_grad()
                _loss([passages[i] for i in batch], weight, bias, cls.window).backward()
                optimizer.step()
                advance(1)
        learned = {"weight": weight.detach().view_as(center), "bias": bias.detach()}
        return cls(layers, {"center": center, "spread": spread, **learned})

    def _score(self, states: Tensor) -> Tensor:
        features = _features(states, self.tensors["center"], self.tensors["spread"])
        return features.flatten(1) @ self.tensors["weight"].flatten() + self.tensors["bias"]


def _features(states: Tensor, center: Tensor, spread: Tensor) -> Tensor:
    """Each layer gets unit size, so that no odd token wins by its sheer length."""
    return functional.rms_norm((states - center) / spread, states.shape[-1:])


def _loss(batch: Sequence[Passage], weight: Tensor, bias: Tensor, window: int) -> Tensor:
    lengths = torch.tensor([len(passage.states) for passage in batch])[:, None]
    scores = torch.cat([passage.states for passage in batch]).flatten(1).float() @ weight + bias
    positions = torch.arange(max(int(lengths.max()), window))
    padded = torch.zeros(len(batch), len(positions)).masked_scatter(positions < lengths, scores)
    means = padded.unfold(1, window, 1).sum(dim=-1) / lengths.clamp_max(window)
    outside = positions[: means.shape[1]] > (lengths - window).clamp_min(0)
    attention = means.detach().masked_fill(outside, -torch.inf).softmax(dim=-1)
    labels = torch.tensor([[float(passage.harmful)] for passage in batch]).expand_as(means)
    losses = functional.binary_cross_entropy_with_logits(means, labels, reduction="none")
    return (attention * losses).sum(dim=-1).mean()
