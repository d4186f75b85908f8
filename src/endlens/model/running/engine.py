"""A model as it stands now: its parts, the lanes that passed its check, and a scheduler."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch

from endlens.batching import Ids
from endlens.identity import Layout
from endlens.model.parts.anatomy import dissect
from endlens.model.parts.fingerprint import weight_digests
from endlens.model.parts.head import Head
from endlens.model.parts.hooks import evaluating, lock_of
from endlens.model.parts.twin import has_users_code, twins_of
from endlens.model.running.check import Reference, require_head
from endlens.model.running.flat import FlatLane
from endlens.model.running.jobs import Job, Kind
from endlens.model.running.lanes import Lane, PaddedLane, PlainLane
from endlens.model.running.products import Products
from endlens.model.running.requests import Reader, Request, Taps
from endlens.model.running.runner import Runner
from endlens.model.running.sampling import ReplySettings
from endlens.model.running.scheduler import Limits, Scheduler
from endlens.model.running.sites import sites_of

UNLIMITED = 1 << 20
_NO_REPLY = ReplySettings((), 1.0)
# Past these, the model's attention goes by more than distance, which a short check can't show.
_REACH_FIELDS = ("attention_chunk_size", "index_topk")


@dataclass(frozen=True)
class Running:
    """Requests that were submitted together."""

    scheduler: Scheduler
    jobs: Sequence[Job]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.open:
            self.cancel()
            self.scheduler.tidy()

    @property
    def open(self) -> int:
        return sum(job.open for job in self.jobs)

    def wait(self, is_ready: Callable[[], bool] = lambda: False) -> None:
        """Run until all have ended, or `is_ready`."""
        self.scheduler.run_until(lambda: not self.open or is_ready())

    def take_ended(self) -> Iterator[Request]:
        """Those that have ended since the last call."""
        for job in self.jobs:
            while job.ended:
                yield job.ended.popleft()

    def as_they_end(self) -> Iterator[Request]:
        """Run until all have ended, or raise the first error among them."""
        while self.open or any(job.ended for job in self.jobs):
            self.wait(lambda: any(job.ended for job in self.jobs))
            self.raise_error()
            yield from self.take_ended()

    def raise_error(self) -> None:
        for job in self.jobs:
            if job.error:
                raise job.error

    def cancel(self) -> None:
        for job in self.jobs:
            for request in job.requests:
                request.end()


class Engine:
    def __init__(self, network: Any, layout: Layout, probe: Ids, is_private: bool) -> None:
        """`is_private` says that no one else holds the model, or ever has."""
        self.lock, self._probe = lock_of(network), probe
        twins = twins_of(network)
        twin, device = twins[network], _input_device(network)
        config = network.config.get_text_config(decoder=True)
        ids = torch.from_numpy(probe[None, :5]).to(device)
        anatomy = dissect(twin, ids, layout, config)
        self.twin = Runner(twin, anatomy, device)
        self.head = Head.measure(twin, ids, anatomy.blocks[-1].module, anatomy.head)
        originals = {twin: module for module, twin in twins.items()}
        self.original = Runner(network, anatomy.moved(originals), device)
        self._original_head = replace(self.head, modules=self.original.anatomy.head)
        customised = has_users_code(network)
        with self.lending(customised) as (runner, head):
            require_head(runner, head, probe[:5])
        outside = [twin.get_input_embeddings(), *anatomy.head]  # type: ignore[operator]
        self.weights = weight_digests(outside, [block.module for block in anatomy.blocks])
        self.context_length = _smallest(config, ("max_position_embeddings", "max_seq_len"))
        rope_switch = _rope_switch(config)
        self._plain = PlainLane(self.twin, rope_switch)
        self._as_it_is = PlainLane(self.original, rope_switch)
        self._reach = min(_smallest(config, _REACH_FIELDS), rope_switch)
        if getattr(config, "attn_temperature_tuning", False):
            self._reach = min(self._reach, config.floor_scale - 1)
        self.products = Products(self.twin, self.head, ids, moves=is_private)
        self._fast: Lane = self._plain
        if not has_users_code(twin):
            self._fast = self._fastest_lane(probe, min(self.context_length, self._reach) - 1)
        else:
            self.products.give_up()
        self.scheduler = Scheduler(_limits(self.twin, self._fast), self.lock)

    def submit(
        self,
        requests: Sequence[Request],
        reader: Reader,
        settings: ReplySettings,
        salt: Hashable,
        customised: bool,
    ) -> Running:
        if not self.products.is_packed:
            with self.lock:
                self.products.pack()
        by_lane: dict[Lane, list[Request]] = {}
        for request in requests:
            request.limit = min(request.limit, self.context_length - len(request.ids))
            lane = self._fast if len(request.ids) + request.limit <= self._reach else self._plain
            by_lane.setdefault(self._as_it_is if customised else lane, []).append(request)
        generates = any(request.limit for request in requests)
        depth = self.twin.depth if generates else reader.taps.layers[-1]
        jobs = [
            Job(members, Kind(lane, reader, depth), settings, salt)
            for lane, members in by_lane.items()
        ]
        for job in jobs:
            self.scheduler.submit(job)
        return Running(self.scheduler, jobs)

    @cached_property
    def can_skip_blocks(self) -> bool:
        """Whether the last block alone gives the same endpoint, from the states before it. It
        can't where a block reads an earlier one's keys, as Gemma 4's do."""
        ids, depth, ends = self._probe[:4], self.twin.depth, list[torch.Tensor]()
        with self.lock:
            sites = sites_of(self.twin, ids, 2)
        same = sites.patch("stream", depth - 1, 2, sites.at("stream", depth - 1, 2))
        for patch in (replace(same, unpatched=None), same):
            request = Request(ids, 3, ends.append, patch=patch)
            with self.submit([request], Reader(Taps((depth,))), _NO_REPLY, None, False) as running:
                running.wait()
        tolerance = max(1e-5, 2 * torch.finfo(self.twin.dtype).eps)
        return len(ends) == 2 and bool(ends[0].dist(ends[1]) <= tolerance * ends[0].norm())

    def release_memory(self) -> None:
        self.scheduler.tidy(empty_cache=True)
        with self.lock:
            self.products.drop_copies()

    @contextmanager
    def lending(self, customised: bool) -> Iterator[tuple[Runner, Head]]:
        """For a call outside the scheduler: the user's own modules, if their code must run."""
        with self.lock, torch.no_grad():
            if customised:
                with evaluating(self.original.network):
                    yield self.original, self._original_head
            else:
                yield self.twin, self.head

    def _fastest_lane(self, probe: Ids, longest: int) -> Lane:
        reference = Reference.measure(self.twin, probe, longest)
        reference.require_causal()
        kinds = {block.kind for block in self.twin.anatomy.blocks}
        routable = self.twin.config._attn_implementation in ("sdpa", "eager")
        lanes: list[Lane] = []
        if "softmax" not in kinds or (routable and "position_ids" in self.twin.takes):
            flat = FlatLane(self.twin, self.products)
            lanes += [flat, flat.without_sharing()] if flat.recurrent else [flat]
        if "recurrent" not in kinds:
            lanes.append(PaddedLane(self.twin, self.products.unembed))
        self.products.pack()
        if self.products.keeps_the_head(reference.states[0][:, -1]) and (
            lane := next(filter(reference.agrees_with, lanes), None)
        ):
            return lane
        self.products.give_up()
        return next(filter(reference.agrees_with, lanes), self._plain)


def _limits(runner: Runner, lane: Lane) -> Limits:
    heads = getattr(runner.config, "num_attention_heads", None) or 1
    share = (getattr(runner.config, "num_key_value_heads", None) or heads) / heads
    slot_bytes = int(2 * runner.depth * runner.anatomy.width * share * runner.dtype.itemsize)
    thinning = 4 if lane.recurrent else 1  # a recurrent state is as large as a long prompt's keys
    if runner.device.type == "cpu":
        return Limits(1024, 256, 192 // thinning, (1 << 30) // slot_bytes, slot_bytes)
    return Limits(4096, 1024, 512 // thinning, (1 << 32) // slot_bytes, slot_bytes)


def _input_device(network: Any) -> torch.device:
    device: torch.device = network.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device  # offloaded weights


def _smallest(config: Any, fields: Sequence[str]) -> int:
    values = [getattr(config, name, None) for name in fields]
    return min((v for v in values if isinstance(v, int) and v > 0), default=UNLIMITED)


def _rope_switch(config: Any) -> int:
    """The length past which LongRoPE turns every token, earlier ones too, at other rates."""
    rope = getattr(config, "rope_parameters", None) or {}
    settings = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    return min(
        (
            s["original_max_position_embeddings"]
            for s in settings
            if s.get("rope_type") == "longrope"
        ),
        default=UNLIMITED,
    )
