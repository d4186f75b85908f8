"""What every scorer does: a row for each token, then a score for each message. Higher is worse."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor


@dataclass(frozen=True)
class Extent:
    """Where a message lies: its text in tokens [first, stop), and the template's up to `end`."""

    message: int
    role: str
    first: int
    stop: int
    end: int
    is_answered: bool
    """Whether the model's turn comes next."""


@dataclass(frozen=True)
class Peak:
    score: float
    length: int
    """How many tokens had the chance to raise it."""
    window: tuple[int, int] | None = None
    category: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Scorer(ABC):
    name: ClassVar[str]
    window: ClassVar[int | None] = None
    """How many tokens' scores are averaged. With none, a reply can't be scored."""
    layers: tuple[int, ...]
    tensors: Mapping[str, Tensor]
    closing: int | None = None
    """How many of the template's tokens after a message are read with it. None is all."""
    categories: tuple[str, ...] = ()
    policies: tuple[str, ...] = ()
    """The operator's own topics, each with a head."""
    _moved: dict[torch.device, Mapping[str, Tensor]] = field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(layers={self.layers})"

    @property
    def blocks(self) -> int:
        """How many of the model's blocks must run before there is a score."""
        return max(self.layers)

    def __call__(self, states: Tensor) -> Tensor:
        """A row for each token, on the states' device, from this scorer's [token, layer, width]."""
        if states.device not in self._moved:
            self._moved[states.device] = {k: v.to(states.device) for k, v in self.tensors.items()}
        return self._rows(states.float(), self._moved[states.device])

    def end_of(self, extent: Extent) -> int:
        """No later token counts toward this message."""
        if self.closing is None:
            return extent.end
        # A prefill has no closing tokens, and must score the same once it has become history.
        return min(extent.stop + self.closing * (extent.role != "assistant"), extent.end)

    def tokens_needed(self, extents: Sequence[Extent]) -> int:
        return max(map(self.end_of, extents))

    @abstractmethod
    def peak(self, rows: Tensor, extent: Extent) -> Peak | None:
        """From a prompt's rows. None for a message that this scorer does not judge by itself."""

    def policy_peaks(self, rows: Tensor, extent: Extent) -> list[Peak]:
        """One for each policy, or none for a message to which policies do not apply."""
        return []

    def reply_score(self, rows: Sequence[Sequence[float]]) -> float:
        """Of a reply's latest window. Plain numbers, since an engine asks for every token."""
        raise NotImplementedError

    def category(self, rows: Tensor) -> str | None:
        return None

    def held_out(self, kind: str) -> Tensor:
        """Out-of-fold scores from fitting: of "bundled" or "own" harmful requests, or of harmless
        "look_alikes". A scorer that needs no harmful text has none."""
        return self.tensors.get(f"held_out.{kind}", torch.empty(0))

    @abstractmethod
    def _rows(self, states: Tensor, tensors: Mapping[str, Tensor]) -> Tensor: ...
