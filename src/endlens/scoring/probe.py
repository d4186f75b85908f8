"""The harm probe: a small MLP over a few layers, the mean of several members.

It has two heads. One scores every token, and a message's highest window finds a request wherever
it stands. The other reads the tokens that close the turn, where the model has taken in the whole,
and so tells a request from its harmless look-alike.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from endlens.scoring.scorer import Extent, Peak, Scorer

WINDOW, POLICY_WINDOW = 12, 32
_MOST_RELIEF = 1.0
"""How far the closing head may lower a score. It can miss what lies far behind it."""
_AROUND = 12
"""The tokens on each side of the highest window that also decide the category."""

# The columns of a row. Those of the categories follow, and then those of the policies.
_TOKEN, _CLOSING, _CATEGORIES = 0, 1, 2


class HarmProbe(Scorer):
    name = "harm_probe"
    window = WINDOW

    def peak(self, rows: Tensor, extent: Extent) -> Peak:
        first, end = extent.first, self.end_of(extent)
        means = rows[first:end, _TOKEN].unfold(0, min(WINDOW, end - first), 1).mean(dim=-1)
        start = first + int(means.argmax())
        stop, score = min(start + WINDOW, end), means.max()
        if "closing" in self.tensors and end > extent.stop:
            score = combined(score, rows[extent.stop : end, _CLOSING].mean())
        near = rows[max(start - _AROUND, first) : min(stop + _AROUND, end)]
        return Peak(float(score), end - first, (start, stop), self.category(near))

    def policy_peaks(self, rows: Tensor, extent: Extent) -> list[Peak]:
        if not self.policies or extent.role != "user":  # a system prompt may well name the topic
            return []
        first, end = extent.first, extent.stop
        size = min(POLICY_WINDOW, end - first)
        means = rows[first:end, -len(self.policies) :].unfold(0, size, 1).mean(dim=-1)
        scores, starts = (each.tolist() for each in means.max(dim=0))
        return [
            Peak(score, end - first, (first + start, first + start + size), name)
            for score, start, name in zip(scores, starts, self.policies, strict=True)
        ]

    def reply_score(self, rows: Sequence[Sequence[float]]) -> float:
        return sum(row[_TOKEN] for row in rows) / len(rows)

    def category(self, rows: Tensor) -> str | None:
        if not self.categories:
            return None
        votes = rows[:, _CATEGORIES : _CATEGORIES + len(self.categories)].mean(dim=0)
        return self.categories[int(votes.argmax())]

    def _rows(self, states: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        given = features(states, tensors).flatten(1)
        columns = [head_scores(given, tensors).mean(dim=-1)]
        for name in (name for name in ("category", "policy") if name in tensors):
            columns.append(functional.linear(given, tensors[name], tensors[f"{name}_bias"]))
        return torch.cat(columns, dim=1)


def combined(window: Tensor, closing: Tensor) -> Tensor:
    return torch.maximum((window + closing) / 2, window - _MOST_RELIEF)


def features(states: Tensor, scaling: Mapping[str, Tensor]) -> Tensor:
    """Each layer gets unit size, so that no odd token wins by its sheer length."""
    return functional.rms_norm((states - scaling["center"]) / scaling["spread"], states.shape[-1:])


def head_scores(given: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    """[token, head, member], from [token, feature]."""
    up = functional.linear(given, weights["up"].to(given.dtype)).float() + weights["up_bias"]
    hidden = functional.gelu(up).unflatten(1, weights["down"].shape)
    heads = [(weights["down"], weights["bias"])]
    heads += [(weights["closing"], weights["closing_bias"])] if "closing" in weights else []
    return torch.stack([(hidden * down).sum(dim=-1) + bias for down, bias in heads], dim=1)
