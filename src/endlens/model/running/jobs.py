"""Requests as the scheduler holds them."""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from endlens.batching import prefix_order, shared_length
from endlens.model.running.lanes import Lane
from endlens.model.running.prefixes import Node, Prefixes
from endlens.model.running.requests import Reader, Request
from endlens.model.running.sampling import ReplySettings, Sampler

_USUAL_REPLY = 256


@dataclass(frozen=True)
class Kind:
    """Requests of one kind can share a pass."""

    lane: Lane
    reader: Reader
    depth: int

    @property
    def cache_bytes(self) -> int:
        return self.reader.cache_bytes if self.lane.shares else 0


@dataclass(eq=False)
class Seat:
    """A request's place in the tree."""

    request: Request
    kind: Kind
    leaf: Node
    sampler: Sampler
    own_tokens: int
    """About how many slots it adds to those of its job. Most replies end before their limit."""
    observed: int = 0
    """How many of its tokens have been shown to the request, or passed over."""
    is_closing: bool = False
    """Whether its reply is whole, and the last token is fed only to be observed."""
    is_paused: bool = False

    @property
    def tokens_left(self) -> int:
        return sum(len(node) - node.computed for node in self.leaf.path())

    def show_rows(self) -> None:
        request = self.request
        length = len(request.ids) + len(request.reply)
        first = max(request.start, self.observed)
        if request.ended or first >= length or (request.reply and not request.observes_reply):
            return
        parts: list[Tensor] = []
        wanted, self.observed = length - first, length
        for piece in (each for node in self.leaf.path()[::-1] for each in reversed(node.rows)):
            parts.append(piece[-wanted:])
            if (wanted := wanted - len(piece)) <= 0:
                break
        try:
            if request.observe(parts[0] if len(parts) == 1 else torch.cat(parts[::-1])):
                request.end()
            request.was_observed = True
        except Exception as error:
            request.end(error)


class Job:
    """The requests of one caller, which takes its turn as one."""

    def __init__(
        self, requests: Sequence[Request], kind: Kind, settings: ReplySettings, salt: Hashable
    ) -> None:
        self.requests, self.kind = requests, kind
        # What can fail does so here, in the caller's thread, and not in whichever steps next.
        self._samplers = [Sampler(request, settings) for request in requests]
        hash(salt)
        # With no cache, even a prefix in flight is not shared: timing would give it away.
        self._owner = (kind, salt) if kind.cache_bytes else object()
        self.waiting: deque[Seat] = deque()
        """Those whose prompts are not done, with common prefixes side by side."""
        self.decoding: list[Seat] = []
        self.open = len(requests)
        self.ended: deque[Request] = deque()
        self.error: Exception | None = None

    def seat(self, prefixes: Prefixes) -> None:
        sequences, shares = [request.ids for request in self.requests], self.kind.lane.shares
        previous = sequences[0][:0]
        for index in prefix_order(sequences) if shares else range(len(sequences)):
            request = self.requests[index]
            own = len(request.ids) - shares * shared_length(previous, request.ids)
            own += min(request.limit // 2, _USUAL_REPLY)
            leaf, sampler = self._held(request, prefixes), self._samplers[index]
            self.waiting.append(Seat(request, self.kind, leaf, sampler, own))
            previous = request.ids

    def sweep(self, prefixes: Prefixes) -> None:
        """Let go of the requests that have ended, and move on those that have begun a reply."""
        while self.waiting and (self.waiting[0].request.ended or self.waiting[0].request.reply):
            self.decoding.append(self.waiting.popleft())
        for seat in [seat for seat in self.decoding if seat.request.ended]:
            self.error = self.error or seat.request.error
            self.decoding.remove(seat)
            self.ended.append(seat.request)
            self.open -= 1
            prefixes.release(seat.leaf, self.kind.cache_bytes)

    def _held(self, request: Request, prefixes: Prefixes) -> Node:
        lane, ids = self.kind.lane, request.ids
        # Any row of a cached prefix may be wanted later.
        first_read = 0 if self.kind.cache_bytes else request.start
        # A reply needs the last token's logits, which no prefix keeps.
        shared = request.patch.position if request.patch else len(ids) - bool(request.limit)
        shared *= lane.shares
        branch = request.branch if lane.recurrent and self.kind.cache_bytes else None
        node = prefixes.hold(self._owner, ids[:shared], first_read, branch)
        if shared == len(ids):
            return node
        return prefixes.hold_alone(node, ids[shared:], first_read - shared)
