"""Tracing more prompts than memory holds, shard by shard, into a store that can be resumed."""

import hashlib
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, get_args

from endlens import progress
from endlens.artifacts import Stored
from endlens.batching import batches_by_size, prefix_order
from endlens.errors import InputError, PromptError
from endlens.identity import Identity
from endlens.model import Decoding, Model, Reader, Taps, Writing
from endlens.prompts.messages import Prompt, as_prompts
from endlens.prompts.refusal import is_settled
from endlens.trace import Positions, Trace
from endlens.trace.store import Store

Finished = Generator[tuple[Writing, dict[str, Any]], None, None]
"""Each reply as it ends, with any more fields to store for it."""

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

    def counted_rows(self, tokens: int) -> float:
        """What a prompt of so many tokens counts for, toward a shard's size."""
        return tokens if self.positions == "all" else 1

    def work(self, model: Model, prompts: Sequence[Prompt]) -> Stored:
        return model.trace(prompts, **asdict(self)).to_stored()

    def fill(self, model: Model, shards: Sequence["Shard"], advance: progress.Advance) -> None:
        for shard in shards:
            try:
                with progress.part_of(advance, len(shard.prompts)):
                    shard.fill(partial(self.work, model, shard.prompts))
            except PromptError as error:  # it counts within the shard
                raise PromptError(shard.indices[error.args[0] - 1] + 1, error.args[1]) from error


@dataclass(frozen=True, kw_only=True)
class ReplyOptions(TraceOptions):
    """All replies are one job, so the batch stays full. A shard is written when its replies end."""

    limit: int
    settings: object
    """The model's own for replies, here only to be part of the job."""
    temperature: float = 0.0
    seed: int = 0
    until_settled: bool = False
    """Whether a reply stops once its refusal label is known."""

    def counted_rows(self, tokens: int) -> float:
        # Most replies end early, and a Ray worker decodes only one shard's together.
        return max(self.limit / 16, 1) if self.positions == "reply" else 1

    def fill(self, model: Model, shards: Sequence["Shard"], advance: progress.Advance) -> None:
        taps, every_token = model.taps(self.layers, self.sublayers), self.positions == "reply"
        until = is_settled if self.until_settled else None
        decoding = Decoding(self.limit, self.temperature, self.seed, until, every_token)
        members = [model.writings(s.prompts, decoding, self.chat, s.indices) for s in shards]
        homes = {writing: number for number, own in enumerate(members) for writing in own}
        ended: list[dict[Writing, dict[str, Any]]] = [{} for _ in shards]
        with closing(self.finished(model, list(homes), taps)) as finished:
            for writing, extras in finished:
                own, shard = members[number := homes[writing]], shards[number]
                ended[number][writing] = extras
                if len(ended[number]) == len(own):
                    tensors, fields = model.trace_of(
                        own, shard.prompts, taps, self.chat
                    ).to_stored()
                    fields |= {name: [ended[number][each][name] for each in own] for name in extras}
                    shard.fill(lambda: (tensors, fields))  # noqa: B023 - called at once
                advance(1)

    def finished(self, model: Model, writings: list[Writing], taps: Taps) -> Finished:
        by_request = {writing.request: writing for writing in writings}
        with model.submit(list(by_request), Reader(taps)) as running:
            for request in running.as_they_end():
                yield by_request[request], {}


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
        self.options.fill(model, [self], lambda prompts: None)

    def fill(self, work: Callable[[], Stored]) -> None:
        self.store.fill(self.number, self.indices, work)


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
        least = SHARD_BYTES // _MOST_PROMPTS
        sizes = [max(int(row_bytes * options.counted_rows(len(ids))), least) for ids in sequences]
        # Shards follow the trie, not the file, so that prompts share a prefix wherever they stand.
        batches = list(batches_by_size(prefix_order(sequences), sizes, SHARD_BYTES))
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
            if self.missing:
                self.missing[0].model.require_weights(model.identity, "trace")
                self.missing[0].options.fill(model, self.missing, advance)
        self.store.sweep()


def options_for(
    model: Model, plain: TraceOptions, max_new_tokens: int, temperature: float, seed: int
) -> TraceOptions:
    if plain.positions not in get_args(Positions):
        raise InputError(f"positions must be in {get_args(Positions)}, not {plain.positions!r}.")
    if plain.positions != "reply":
        return plain
    Decoding(max_new_tokens, temperature, seed)  # raises before a folder is made
    return ReplyOptions(
        **asdict(plain),
        limit=max_new_tokens,
        settings=model.reply_settings,
        temperature=float(temperature),
        seed=seed,
    )


def trace_to_folder(
    model: Model,
    prompts: Iterable[Prompt],
    folder: str | Path,
    *,
    sublayers: bool = False,
    layers: Iterable[int] | None = None,
    positions: Positions = "last",
    chat: bool = True,
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    seed: int = 0,
) -> Trace:
    """`model.trace`, or with `positions="reply"` `model.trace_and_generate`, streamed to disk.

    The same call takes up an unfinished folder.
    """
    plain = TraceOptions(sublayers, None if layers is None else tuple(layers), positions, chat)
    options = options_for(model, plain, max_new_tokens, temperature, seed)
    Plan.of(model, prompts, options, partial(Store.create, folder)).run(model)
    return Trace.load(folder)
