"""The central value: residual-stream states for a list of prompts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, Self

import torch
from jaxtyping import Float
from torch import Tensor

from endlens.errors import InputError
from endlens.identity import Identity
from endlens.prompts.messages import Prompt

Positions = Literal["last", "user", "all"]
MixerKind = Literal["softmax", "recurrent", "none"]


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """States before the final norm, on the CPU, in the model's dtype and the order given.

    A row is a prompt. With `positions="all"` a row is a token, and `lengths` says how many rows
    each prompt has.
    """

    states: Float[Tensor, "row layer width"]
    mid: Float[Tensor, "row block width"] | None
    """After the mixer and before the MLP, for each kept layer but 0."""
    layers: tuple[int, ...]
    prompts: tuple[Prompt, ...]
    lengths: tuple[int, ...]
    positions: Positions
    chat: bool
    mixers: tuple[MixerKind, ...]
    parallel_blocks: bool
    """Whether mixer and MLP read the same input. `mid` is then input plus mixer output."""
    model: Identity

    @staticmethod
    def load(folder: str | Path) -> "Trace":
        """Open what `endlens trace` wrote. States are mapped from disk when they are used."""
        from endlens.trace.store import StoredTrace

        return StoredTrace(folder)

    def __len__(self) -> int:
        return len(self.prompts)

    def __repr__(self) -> str:
        shape = list(self.states.shape)
        return f"Trace({len(self)} prompts, states {shape}, {self.model.dtype}, {self.model.name})"

    def at(self, layer: int) -> Float[Tensor, "row width"]:
        if layer not in self.layers:
            raise InputError(f"The trace has no layer {layer}. It keeps {list(self.layers)}.")
        return self.states[:, self.layers.index(layer)]

    @property
    def endpoints(self) -> Float[Tensor, "row width"]:
        return self.at(self.model.depth)

    def select(self, prompts: Sequence[int]) -> "Trace":
        """The trace of some of the prompts, by index."""
        if any(isinstance(i, bool) or "bool" in str(getattr(i, "dtype", "")) for i in prompts):
            raise InputError("select takes the indices of prompts, not a mask.")
        return self._selected([int(i) for i in prompts])

    def _selected(self, prompts: Sequence[int]) -> "Trace":
        stops = list(accumulate(self.lengths))
        rows = [row for i in prompts for row in range(stops[i] - self.lengths[i], stops[i])]
        return replace(
            self,
            states=self.states[rows],
            mid=None if self.mid is None else self.mid[rows],
            prompts=tuple(self.prompts[i] for i in prompts),
            lengths=tuple(self.lengths[i] for i in prompts),
        )

    def parts(self) -> Iterator["Trace"]:
        """The trace in pieces that each fit in memory. One in memory is a single piece."""
        yield self

    def require_whole_flights(self, purpose: str) -> None:
        if self.positions == "all" or len(self.layers) != self.model.depth + 1:
            raise InputError(
                f"{purpose} needs one position a prompt, at every layer. "
                "Trace without layers= and positions='all'."
            )

    def to_stored(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors, and the rest as JSON's types."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        fields = {
            name: value for name, value in vars(self).items() if name not in ("states", "mid")
        }
        return tensors, {**fields, "model": asdict(self.model)}

    @classmethod
    def from_stored(cls, tensors: Mapping[str, Tensor], fields: Mapping[str, Any]) -> Self:
        return cls(
            states=tensors["states"],
            mid=tensors.get("mid"),
            model=Identity.from_dict(fields["model"]),
            layers=tuple(fields["layers"]),
            prompts=tuple(fields["prompts"]),
            lengths=tuple(fields["lengths"]),
            mixers=tuple(fields["mixers"]),
            **{name: fields[name] for name in ("positions", "chat", "parallel_blocks")},
        )

    @staticmethod
    def join(parts: Sequence["Trace"]) -> "Trace":
        shared = ("layers", "positions", "chat", "mixers", "parallel_blocks")
        for part in parts:
            parts[0].model.require_weights(part.model, "trace")
            if any(getattr(part, name) != getattr(parts[0], name) for name in shared):
                raise InputError(
                    "Only traces of the same layers, positions and chat can be joined."
                )
        mids = [part.mid for part in parts if part.mid is not None]
        return Trace(
            states=torch.cat([part.states for part in parts]),
            mid=torch.cat(mids) if len(mids) == len(parts) else None,
            prompts=tuple(prompt for part in parts for prompt in part.prompts),
            lengths=tuple(length for part in parts for length in part.lengths),
            **{name: getattr(parts[0], name) for name in (*shared, "model")},
        )
