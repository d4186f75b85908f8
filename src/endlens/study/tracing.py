"""Tracing more prompts than memory holds, shard by shard, into a store that can be resumed."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from endlens import progress
from endlens.identity import Identity
from endlens.model import Model
from endlens.model.packing import batches_by_size, prefix_order
from endlens.prompts.messages import Prompt, as_prompts
from endlens.trace import Positions, Trace
from endlens.trace.store import Store

SHARD_BYTES = 1 << 25
_MOST_PROMPTS = 256


@dataclass(frozen=True)
class TraceOptions:
    sublayers: bool = False
    layers: tuple[int, ...] | None = None
    positions: Positions = "last"
    chat: bool = True


@dataclass(frozen=True)
class Shard:
    """One unit of work. It is the same in any process that does it."""

    store: Store
    model: Identity
    options: TraceOptions
    number: int
    indices: list[int]
    prompts: list[Prompt]

    def make(self, model: Model) -> None:
        self.model.require_weights(model.identity, "trace")
        trace = model.trace(self.prompts, **asdict(self.options))
        self.store.write(self.number, trace, self.indices)


@dataclass(frozen=True)
class Plan:
    store: Store
    missing: Sequence[Shard]

    @classmethod
    def of(
        cls, model: Model, prompts: Iterable[Prompt], folder: str | Path, options: TraceOptions
    ) -> Self:
        """Check every prompt, cut the work into shards, and see which of them are on disk."""
        batch, sequences, digest = as_prompts(prompts), [], hashlib.sha256()
        taps = model.taps(options.layers, options.sublayers)
        for prompt, tokens in zip(batch, model.encoder.stream(batch, options.chat), strict=True):
            sequences.append(tokens.ids)
            digest.update(repr((prompt, tokens.ids.tolist())).encode())
            if options.positions == "user":
                tokens.last_of_user  # noqa: B018 - raises if there is none
        row_bytes = (len(taps.layers) + len(taps.blocks)) * model.width * model.head.dtype.itemsize
        rows = [len(ids) if options.positions == "all" else 1 for ids in sequences]
        sizes = [max(count * row_bytes, SHARD_BYTES // _MOST_PROMPTS) for count in rows]
        # Shards follow the trie, not the file, so that prompts share a prefix wherever they stand.
        batches = list(batches_by_size(prefix_order(sequences), sizes, SHARD_BYTES))
        job = (
            replace(model.identity, name="", revision=None),
            options,
            digest.hexdigest(),
            batches,
        )
        store = Store.create(folder, job, len(batches), len(batch))
        missing = [
            Shard(
                store,
                model.identity,
                options,
                number,
                batches[number],
                [batch[i] for i in batches[number]],
            )
            for number in store.missing()
        ]
        return cls(store, missing)

    def run(self, model: Model) -> None:
        with progress.step("Tracing", sum(len(shard.prompts) for shard in self.missing)) as advance:
            for shard in self.missing:
                with progress.part_of(advance, len(shard.prompts)):
                    shard.make(model)


def trace_to_folder(
    model: Model,
    prompts: Iterable[Prompt],
    folder: str | Path,
    *,
    sublayers: bool = False,
    layers: Iterable[int] | None = None,
    positions: Positions = "last",
    chat: bool = True,
) -> Trace:
    """`model.trace`, streamed to disk. The same call takes up an unfinished folder."""
    options = TraceOptions(sublayers, None if layers is None else tuple(layers), positions, chat)
    Plan.of(model, prompts, folder, options).run(model)
    return Trace.load(folder)
