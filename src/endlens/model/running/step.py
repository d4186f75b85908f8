"""One step: the next tokens of some requests, run as one pass or a few."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from endlens.model.running.jobs import Kind, Seat
from endlens.model.running.pool import KeyPool
from endlens.model.running.prefixes import Node
from endlens.model.running.runner import Pass
from endlens.model.running.sampling import next_tokens
from endlens.model.running.segments import Segment


class _Abandoned(Exception):
    """Every request of the step has ended, so the deeper blocks need not run."""


class Step:
    def __init__(self, kind: Kind, pool: KeyPool) -> None:
        self._kind, self._pool = kind, pool
        self._segments: dict[Node, Segment] = {}
        self._routes: dict[Seat, list[Segment]] = {}
        self._due: dict[Segment | None, list[Seat]] = defaultdict(list)
        """The seats that are up to date once a segment has run."""
        self._errors: dict[Segment, Exception] = {}
        self.complete: set[Seat] = set()
        self.tokens = 0
        self.sampled: list[tuple[Seat, int]] = []

    @property
    def has_failed(self) -> bool:
        return bool(self._errors)

    def add(self, seat: Seat, room: int) -> bool:
        """Take in a seat's next tokens, until the step has `room`. Returns whether all fitted."""
        if seat in self.complete:
            return True
        lane, request = self._kind.lane, seat.request
        path = [seat.leaf] if request.reply else seat.leaf.path()
        if lane.recurrent and not request.reply:
            _forget_stateless(path)
        route = self._routes[seat] = []
        for node in (node for node in path if node.computed < len(node)):
            segment = self._segments.get(node)
            stop = node.computed if segment is None else segment.stop
            more = len(node) - stop
            if lane.shares and not request.reply:
                more = min(more, max(room - self.tokens, 0))
            if segment is None and more:
                segment = self._begin(node)
                segment.patch = request.patch if node.key is None else None
            if segment is not None:
                segment.stop, self.tokens = stop + more, self.tokens + more
                segment.keeps_state |= segment.stop < len(node) or bool(request.limit)
                segment.keeps_state |= bool(self._kind.cache_bytes) or node is not seat.leaf
                route.append(segment)
            if stop + more < len(node):
                return False
        if route and seat.leaf.key is None:
            route[-1].needs_logits = bool(request.limit) and not seat.is_closing
            wanted = request.observes_reply or self._kind.cache_bytes
            route[-1].is_read = bool(wanted or not request.reply)
        self.complete.add(seat)
        return True

    def run(self) -> None:
        segments = list(self._segments.values())
        batches = list(self._kind.lane.batches(segments)) if segments else []
        order = {segment: number for number, batch in enumerate(batches) for segment in batch}
        for seat in (seat for seat in self._routes if seat in self.complete):
            last = max(self._routes[seat][::-1], key=order.__getitem__, default=None)
            self._due[last].append(seat)
        try:
            for batch in batches:
                self._attempt(batch)
        except _Abandoned:
            return
        for seat, route in self._routes.items():
            if failed := [self._errors[each] for each in route if each in self._errors]:
                seat.request.end(failed[0])
        self._conclude(self._due[None])

    def _begin(self, node: Node) -> Segment:
        assert node.parent is not None
        earlier = None if node.computed else self._segments.get(node.parent)
        segment = Segment(node, node.computed, node.computed, earlier, bool(node.children))
        node.slots = np.append(node.slots, self._pool.take(len(node) - len(node.slots)))
        self._segments[node] = segment
        return segment

    def _attempt(self, batch: Sequence[Segment]) -> None:
        if self._errors:
            for segment in batch:
                above = (self._segments.get(node) for node in segment.node.path())
                if failed := [self._errors[each] for each in above if each in self._errors]:
                    self._errors[segment] = failed[0]
            batch = [segment for segment in batch if segment not in self._errors]
        try:
            if batch:
                self._pass(batch)
            return
        except _Abandoned:
            raise
        except Exception as error:
            if len(batch) == 1:
                self._errors[batch[0]] = error
                return
        for segment in batch:  # one request's fault must not end those that shared its pass
            self._attempt([segment])

    def _pass(self, batch: Sequence[Segment]) -> None:
        kind = self._kind
        work = Pass(batch, kind.reader.taps, kind.depth, partial(self._read, batch))
        logits = kind.lane.run(work, self._pool)
        if logits is not None:
            seats = [self._due[segment][0] for segment in batch if segment.needs_logits]
            tokens = next_tokens([seat.sampler for seat in seats], logits)
            self.sampled += zip(seats, tokens, strict=True)
        for segment in batch:
            segment.node.computed, segment.node.state = segment.stop, segment.state or None
        self._conclude([seat for segment in batch for seat in self._due[segment]])

    def _read(self, batch: Sequence[Segment], states: Tensor) -> None:
        reduce = self._kind.reader.reduce
        with torch.inference_mode(False), torch.no_grad():  # callers get ordinary tensors
            rows = (reduce(states) if reduce else states).cpu()
            counts = [len(segment) - segment.first_read for segment in batch]
            for segment, part in zip(batch, rows.split(counts), strict=True):
                if len(part):
                    segment.node.store(segment.start + segment.first_read, part)
            for segment in batch:
                for seat in self._due[segment]:
                    seat.show_rows()
        goes_deeper = self._kind.depth > self._kind.reader.taps.layers[-1]
        if goes_deeper and all(seat.request.ended for seat in self._routes):
            raise _Abandoned

    def _conclude(self, seats: Sequence[Seat]) -> None:
        for seat in seats:
            seat.show_rows()
            if seat.is_closing or not seat.request.limit:
                seat.request.end()


def _forget_stateless(path: Sequence[Node]) -> None:
    """A node that was split has no recurrent state at the cut. To go on from it, run it again."""
    for node, parent in zip(path[:0:-1], path[-2::-1], strict=True):
        if not node.computed and parent.state is None:
            parent.computed = 0
