"""What a caller asks of the scheduler."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from endlens.batching import Ids

Site = Literal["stream", "mixer", "mlp"]


@dataclass(frozen=True)
class Taps:
    layers: tuple[int, ...]
    mid: bool = False

    @property
    def blocks(self) -> tuple[int, ...]:
        """The blocks whose midpoints are read, counted from 1."""
        return tuple(layer for layer in self.layers if layer and self.mid)


@dataclass(frozen=True, eq=False)
class Reader:
    """What is taken from each token. Requests share passes and prefixes only if they share this."""

    taps: Taps
    reduce: Callable[[Tensor], Tensor] | None = None
    """From [token, site, width] on the model's device to a row a token. Sites are the layers,
    then the midpoints. With none, the rows are the states themselves."""
    cache_bytes: int = 0
    """How much memory prefixes may keep, with their rows, once their requests have ended."""


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    """Zero is greedy."""
    top_p: float = 1.0
    seed: int | None = None


@dataclass(frozen=True)
class Patch:
    """A vector that takes the place of a prompt token's own: its state at a layer, or what the
    mixer or the MLP of the block before that layer gives."""

    layer: int
    position: int
    vector: Tensor
    site: Site = "stream"
    unpatched: Tensor | None = None
    """[token, width], from `position` on: the states after the blocks that it leaves alone. With
    them, a lane need not run those blocks."""

    @property
    def blocks_before(self) -> int:
        return self.layer - (self.site != "stream")

    @property
    def skip(self) -> int:
        return 0 if self.unpatched is None else self.blocks_before


@dataclass(eq=False)
class Request:
    ids: Ids
    start: int
    """The first token whose row is observed."""
    observe: Callable[[Tensor], bool | None]
    """Gets the prompt's rows, on the CPU, before any deeper block has run on its last token.
    True ends the request."""
    limit: int = 0
    """The most tokens to generate."""
    sampling: Sampling = field(default_factory=Sampling)
    is_settled: Callable[[list[int]], bool] | None = None
    """Given the reply so far, whether to stop."""
    observes_reply: bool = False
    """Whether `observe` also gets each reply token's row, the last one's too."""
    patch: Patch | None = None
    branch: int | None = None
    """Where a later prompt is likely to part from this one. A recurrent state is kept there."""

    reply: list[int] = field(default_factory=list, init=False)
    error: Exception | None = field(default=None, init=False)
    was_observed: bool = field(default=False, init=False)
    ended: bool = field(default=False, init=False)

    def end(self, error: Exception | None = None) -> None:
        """From any thread. The rest of its batch goes on."""
        if not self.ended:
            self.error, self.ended = error, True
