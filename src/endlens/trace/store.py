"""A trace on disk: safetensors shards and a manifest.

The manifest is written first and says how many shards there will be. Each shard is written whole
or not at all, and carries the job's digest and its own checksum. So the files present are the
progress: a run resumes by making the shards that are missing, from any number of processes.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import accumulate
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from endlens import artifacts
from endlens.errors import ArtifactError, InputError
from endlens.identity import Identity
from endlens.prompts.messages import Prompt
from endlens.trace.trace import Trace

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Store:
    folder: Path
    job: str
    """A digest of the model, the prompts and the options."""
    shards: int
    prompts: int

    @classmethod
    def create(cls, folder: str | Path, job: object, shards: int, prompts: int) -> Self:
        """Start a store, or take up the one that the same job left."""
        store = cls(
            Path(folder).absolute(), hashlib.sha256(repr(job).encode()).hexdigest(), shards, prompts
        )
        if not (store.folder / MANIFEST).exists():
            if any(store.folder.glob("shard-*.safetensors")):
                raise ArtifactError(
                    f"{folder} holds shards but no {MANIFEST}. Choose another folder."
                )
            fields = {**artifacts.header("trace"), **asdict(store)}
            del fields["folder"]
            artifacts.write_text(store.folder / MANIFEST, json.dumps(fields, indent=1))
        elif cls.open(folder) != store:
            raise InputError(
                f"{folder} holds a trace of another model, other prompts or other options. "
                "Choose another folder, or delete that one."
            )
        for leftover in store.folder.glob(".*.partial"):
            leftover.unlink(missing_ok=True)
        return store

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        path = Path(folder) / MANIFEST
        if not path.is_file():
            raise InputError(
                f"There is no trace in {folder}: it has no {MANIFEST}. Check the path."
            )
        fields = artifacts.read_json(path, "trace")
        try:
            return cls(
                Path(folder).absolute(),
                fields["job"],
                int(fields["shards"]),
                int(fields["prompts"]),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise ArtifactError(f"{path} is damaged. Restore it, or trace again.") from error

    def path(self, shard: int) -> Path:
        return self.folder / f"shard-{shard:05}.safetensors"

    def missing(self) -> list[int]:
        """The shards still to be made. A damaged one is among them."""
        return [shard for shard in range(self.shards) if not self._is_whole(shard)]

    def write(self, shard: int, trace: Trace, indices: Sequence[int]) -> None:
        tensors, fields = trace.to_stored()
        place = {"job": self.job, "shard": shard, "indices": list(indices)}
        artifacts.save(self.path(shard), "shard", tensors, fields | place)

    def read(self, shard: int) -> tuple[Trace, list[int]]:
        """A shard's trace, mapped from its file, and its prompts' places in the order given."""
        tensors, fields = artifacts.load(self.path(shard), "shard")
        self._require_ours(shard, fields)
        return Trace.from_stored(tensors, fields), fields["indices"]

    def fields(self, shard: int) -> dict[str, Any]:
        if not self.path(shard).is_file():
            raise ArtifactError(
                f"{self.path(shard)} is missing, so the trace is unfinished. "
                "Run the same endlens trace command again."
            )
        fields = artifacts.peek(self.path(shard), "shard")
        self._require_ours(shard, fields)
        return fields

    def _require_ours(self, shard: int, fields: Mapping[str, Any]) -> None:
        if (fields.get("job"), fields.get("shard")) != (self.job, shard):
            raise ArtifactError(
                f"{self.path(shard)} belongs to another trace or place. "
                "Run the same endlens trace command again to replace it."
            )

    def _is_whole(self, shard: int) -> bool:
        try:
            self.read(shard)
        except (ArtifactError, InputError):
            return False
        return True


class StoredTrace(Trace):
    """A trace that stays on disk. `at`, `select` and `parts` hold only what they return; `states`
    and `mid` gather every shard, on first use."""

    def __init__(self, folder: str | Path) -> None:
        store = Store.open(folder)
        prompts: list[Prompt] = [""] * store.prompts
        lengths, places = [0] * store.prompts, [(0, 0)] * store.prompts
        for shard in range(store.shards):
            fields = store.fields(shard)
            for row, index in enumerate(fields["indices"]):
                prompts[index], lengths[index] = fields["prompts"][row], fields["lengths"][row]
                places[index] = shard, row
        self._store: Store
        self._places: list[tuple[int, int]]
        vars(self).update(
            {name: fields[name] for name in ("positions", "chat", "parallel_blocks")},
            layers=tuple(fields["layers"]),
            mixers=tuple(fields["mixers"]),
            model=Identity.from_dict(fields["model"]),
            prompts=tuple(prompts),
            lengths=tuple(lengths),
            _store=store,
            _places=places,
        )

    def __repr__(self) -> str:
        return f"Trace({len(self)} prompts in {self._store.folder}, {self.model.name})"

    @cached_property
    def states(self) -> Tensor:
        return self._gathered(range(len(self)), lambda part: part.states)

    @cached_property
    def mid(self) -> Tensor | None:
        has_mid = next(self.parts()).mid is not None
        return self._gathered(range(len(self)), attrgetter("mid")) if has_mid else None

    def at(self, layer: int) -> Tensor:
        return self._gathered(range(len(self)), lambda part: part.at(layer))

    def parts(self) -> Iterator[Trace]:
        return (self._store.read(shard)[0] for shard in range(self._store.shards))

    def _selected(self, prompts: Sequence[int]) -> Trace:
        like = next(self.parts())
        if not prompts:
            return like.select([])
        return replace(
            like,
            states=self._gathered(prompts, lambda part: part.states),
            mid=None if like.mid is None else self._gathered(prompts, attrgetter("mid")),
            prompts=tuple(self.prompts[i] for i in prompts),
            lengths=tuple(self.lengths[i] for i in prompts),
        )

    def _gathered(self, prompts: Sequence[int], take: Callable[[Trace], Tensor]) -> Tensor:
        """The rows of some prompts, in the order asked, with one shard mapped at a time."""
        starts = [0, *accumulate(self.lengths[i] for i in prompts)]
        wanted = defaultdict(list)
        for index, start in zip(prompts, starts, strict=False):
            shard, row = self._places[index]
            wanted[shard].append((row, start))
        gathered = torch.empty(0)
        for number, (shard, places) in enumerate(wanted.items()):
            part = self._store.read(shard)[0]
            pieces = take(part).split(list(part.lengths))
            if number == 0:
                gathered = pieces[0].new_empty(starts[-1], *pieces[0].shape[1:])
            for row, start in places:
                gathered[start : start + len(pieces[row])] = pieces[row]
        return gathered
