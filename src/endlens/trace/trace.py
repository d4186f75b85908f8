"""The central value: residual-stream states for a list of prompts."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import accumulate, zip_longest
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, Self

import torch
from jaxtyping import Float
from torch import Tensor

from endlens import artifacts
from endlens.artifacts import Stored
from endlens.errors import InputError
from endlens.identity import Identity
from endlens.prompts.messages import Chat, Prompt, beside_messages
from endlens.results.provenance import Provenance
from endlens.trace.store import Store

Positions = Literal["last", "user", "all", "reply"]
MixerKind = Literal["softmax", "recurrent", "none"]

_STAMP = attrgetter("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")


@dataclass(frozen=True)
class Written:
    """The reply to one prompt."""

    text: str
    tokens: tuple[str, ...]
    """The prompt's last token, and with `positions="reply"` each of the reply's after it."""
    length: int
    """In tokens. The one that ends a turn is not among them."""
    thought_end: int | None
    """The place in the reply, counted from 1, of the token that closes its first thought."""
    is_cut: bool
    """Whether it reached the most tokens allowed."""


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """States before the final norm, on the CPU, in the model's dtype and the order given.

    A row is a prompt. With `positions="all"` or `"reply"` a row is a token, and `lengths` says how
    many rows each prompt has.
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
    replies: tuple[Written, ...] = ()
    """One for each prompt, if the trace was made while they were written."""

    @staticmethod
    def load(folder: str | Path) -> "Trace":
        """Open what `endlens trace` wrote. States are mapped from disk when they are used."""
        return StoredTrace(Store.open(folder))

    def __len__(self) -> int:
        return len(self.prompts)

    def __repr__(self) -> str:
        shape = list(self.states.shape)
        return f"Trace({len(self)} prompts, states {shape}, {self.model.dtype}, {self.model.name})"

    def at(self, layer: int) -> Float[Tensor, "row width"]:
        return self.states[:, self._column(layer)]

    def _column(self, layer: int) -> int:
        if layer not in self.layers:
            raise InputError(f"The trace has no layer {layer}. It keeps {list(self.layers)}.")
        return self.layers.index(layer)

    @property
    def endpoints(self) -> Float[Tensor, "row width"]:
        return self.at(self.model.depth)

    @property
    def tokens(self) -> list[str]:
        """Each row's token as text, in a trace that has `replies`."""
        return [token for reply in self.replies for token in reply.tokens]

    @property
    def has_every_layer(self) -> bool:
        return len(self.layers) == self.model.depth + 1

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
            replies=tuple(self.replies[i] for i in prompts if self.replies),
        )

    def parts(self) -> Iterator["Trace"]:
        """The trace in pieces that each fit in memory. One in memory is a single piece."""
        yield self

    def require_whole_flights(self, purpose: str) -> None:
        if self.positions in ("all", "reply") or not self.has_every_layer:
            raise InputError(
                f"{purpose} needs one position a prompt, at every layer. "
                "Trace without layers=, and with positions='last'."
            )

    def provenance(self, seed: int | None, **inputs: object) -> Provenance:
        """For a result that is made from this trace."""
        states = artifacts.digest({"": self.at(self.layers[-1]).contiguous()})
        return Provenance.of(self.model, seed, prompts=self.prompts, states=states, **inputs)

    def to_stored(self) -> Stored:
        """The tensors, and the rest as JSON's types."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        fields = {
            name: value for name, value in vars(self).items() if name not in ("states", "mid")
        }
        replies = list(map(asdict, fields.pop("replies")))
        fields |= {"replies": replies} if replies else {}
        beside = list(map(beside_messages, self.prompts))
        fields |= {"beside": beside} if any(beside) else {}
        return tensors, {**fields, "model": asdict(self.model)}

    @classmethod
    def from_stored(cls, tensors: Mapping[str, Tensor], fields: Mapping[str, Any]) -> Self:
        return cls(states=tensors["states"], mid=tensors.get("mid"), **_attributes(fields))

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
        replies = [reply for part in parts for reply in part.replies]
        return Trace(
            replies=tuple(replies if len(replies) == sum(map(len, parts)) else ()),
            states=torch.cat([part.states for part in parts]),
            mid=torch.cat(mids) if len(mids) == len(parts) else None,
            prompts=tuple(prompt for part in parts for prompt in part.prompts),
            lengths=tuple(length for part in parts for length in part.lengths),
            **{name: getattr(parts[0], name) for name in (*shared, "model")},
        )


class StoredTrace(Trace):
    """A trace that stays on disk. `at`, `select` and `parts` hold only what they return; `states`
    and `mid` gather every shard, on first use."""

    _store: Store
    _fields: dict[str, Any]
    _checked: dict[int, object]

    def __init__(self, store: Store, model: Identity | None = None) -> None:
        fields = store.fields() | ({"model": asdict(model)} if model else {})
        vars(self).update(_attributes(fields), _store=store, _fields=fields, _checked={})

    def __repr__(self) -> str:
        return f"Trace({len(self)} prompts in {self._store.folder}, {self.model.name})"

    @cached_property
    def states(self) -> Tensor:
        return self._gathered(range(len(self)), ["states"])["states"]

    @cached_property
    def mid(self) -> Tensor | None:
        has_mid = next(self.parts()).mid is not None
        return self._gathered(range(len(self)), ["mid"])["mid"] if has_mid else None

    def at(self, layer: int) -> Tensor:
        return self._gathered(range(len(self)), ["states"], self._column(layer))["states"]

    def parts(self) -> Iterator[Trace]:
        return (Trace.from_stored(*self._store.read(shard)) for shard in range(self._store.shards))

    def _selected(self, prompts: Sequence[int]) -> Trace:
        if not prompts:
            return next(self.parts()).select([])
        names = self._fields.keys() & {"prompts", "beside", "lengths", "replies"}
        chosen = {name: [self._fields[name][i] for i in prompts] for name in names}
        return Trace.from_stored(self._gathered(prompts, ["states", "mid"]), self._fields | chosen)

    def _read(self, shard: int) -> Stored:
        """Reading a layer at a time comes back to each shard. An untouched one is hashed once."""
        path = self._store.path(shard)
        stamp = _STAMP(path.stat()) if path.exists() else None
        stored = self._store.read(shard, check=stamp != self._checked.get(shard))
        self._checked[shard] = stamp
        return stored

    def _gathered(
        self, prompts: Sequence[int], names: Sequence[str], column: int | slice = slice(None)
    ) -> dict[str, Tensor]:
        """The rows of some prompts, in the order asked, with one shard mapped at a time."""
        starts = [0, *accumulate(self.lengths[i] for i in prompts)]
        wanted = defaultdict(list)
        for index, start in zip(prompts, starts, strict=False):
            shard, row = self._fields["places"][index]
            wanted[shard].append((row, start))
        gathered: dict[str, Tensor] = {}
        for shard, places in wanted.items():
            tensors, fields = self._read(shard)
            for name in tensors.keys() & names:
                pieces = tensors[name][:, column].split(fields["lengths"])
                if name not in gathered:
                    gathered[name] = pieces[0].new_empty(starts[-1], *pieces[0].shape[1:])
                for row, start in places:
                    gathered[name][start : start + len(pieces[row])] = pieces[row]
        return gathered


def _attributes(fields: Mapping[str, Any]) -> dict[str, Any]:
    requests = zip_longest(fields["prompts"], fields.get("beside", ()))
    return {
        "prompts": tuple(Chat(prompt, **rest) if rest else prompt for prompt, rest in requests),
        "model": Identity.from_dict(fields["model"]),
        "replies": tuple(
            Written(**each | {"tokens": tuple(each["tokens"])})
            for each in fields.get("replies", ())
        ),
        **{name: tuple(fields[name]) for name in ("layers", "lengths", "mixers")},
        **{name: fields[name] for name in ("positions", "chat", "parallel_blocks")},
    }
