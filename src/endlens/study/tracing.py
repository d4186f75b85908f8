"""Tracing more prompts than memory holds, shard by shard, into a store that can be resumed."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from endlens import progress
from endlens.artifacts import Stored
from endlens.batching import batches_by_size, prefix_order
from endlens.identity import Identity
from endlens.model import Model
from endlens.prompts.messages import Prompt, as_prompts
from endlens.trace import Positions, Trace
from endlens.trace.store import Store

SHARD_BYTES = 1 << 25
_MOST_PROMPTS = 256


@dataclass(frozen=True)
class TraceOptions:
    """How prompts are cut into shards, and what is done to each. The repr is part of the job's
    digest, so a change to it strands unfinished folders."""

    sublayers: bool = False
    layers: tuple[int, ...] | None = None
    positions: Positions = "last"
    chat: bool = True

    def batches(self, order: Sequence[int], sizes: Sequence[int]) -> list[list[int]]:
        counted = [max(size, SHARD_BYTES // _MOST_PROMPTS) for size in sizes]
        return list(batches_by_size(order, counted, SHARD_BYTES))

    def work(self, model: Model, prompts: Sequence[Prompt]) -> Stored:
        return model.trace(prompts, **asdict(self)).to_stored()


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
        self.store.fill(self.number, self.indices, lambda: self.options.work(model, self.prompts))


@dataclass(frozen=True)
class Plan:
    store: Store
    missing: Sequence[Shard]

    @classmethod
    def of(
        cls,
        model: Model,
        prompts: Iterable[Prompt],
        options: TraceOptions,
        store_for: Callable[[object, int, int], Store],
    ) -> Self:
        """Check every prompt, cut the work into shards, and see which of them are on disk.
        `store_for` takes the job, and its counts of shards and prompts."""
        batch, sequences, digest = as_prompts(prompts), [], hashlib.sha256()
        taps = model.taps(options.layers, options.sublayers)
        for prompt, tokens in zip(batch, model.encoder.stream(batch, options.chat), strict=True):
            sequences.append(tokens.ids)
            digest.update(repr((prompt, tokens.ids.tolist())).encode())
            if options.positions == "user":
                tokens.last_of_user  # noqa: B018 - raises if there is none
        row_bytes = (len(taps.layers) + len(taps.blocks)) * model.width * model.head.dtype.itemsize
        sizes = [row_bytes * (len(ids) if options.positions == "all" else 1) for ids in sequences]
        # Shards follow the trie, not the file, so that prompts share a prefix wherever they stand.
        batches = options.batches(prefix_order(sequences), sizes)
        job = (
            replace(model.identity, name="", revision=None),
            options,
            digest.hexdigest(),
            batches,
        )
        store = store_for(job, len(batches), len(batch))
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

    def run(self, model: Model, title: str = "Tracing") -> None:
        with progress.step(title, self.store.prompts) as advance:
            advance(self.store.prompts - sum(len(shard.prompts) for shard in self.missing))
            for shard in self.missing:
                with progress.part_of(advance, len(shard.prompts)):
                    shard.make(model)
        self.store.sweep()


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
    Plan.of(model, prompts, options, partial(Store.create, folder)).run(model)
    return Trace.load(folder)
