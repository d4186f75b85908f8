"""The one way to run: every trace, reply and screening is a request here.

It has no thread. Whoever waits for a request takes steps, for everyone's requests, and a request
may join or end between any two. Each step is of one kind of work, and the kinds share the machine:
a prompt's next chunk, with the replies that can ride along, or, at twice the share, replies alone.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from endlens.model.running.jobs import Job, Kind, Seat
from endlens.model.running.pool import KeyPool
from endlens.model.running.prefixes import Prefixes
from endlens.model.running.step import Step

_PASS_COST = 32  # in tokens: a pass reads every weight, however few it has
_JOBS_AT_ONCE = 4  # times the slots of one job: past that, only short prompts start

Turn = tuple[Kind, bool]
"""A kind of request, and whether prompts are read."""


@dataclass(frozen=True)
class Limits:
    step_tokens: int
    """The most prompt tokens in a step, for one large job."""
    shared_step_tokens: int
    """The same where others wait, or may come."""
    rows: int
    """The most replies that one job decodes at once."""
    slots: int
    """About the most keys that it holds for them."""
    slot_bytes: int
    """About what one token's keys and values take."""


class Scheduler:
    def __init__(self, limits: Limits, model_lock: threading.RLock) -> None:
        self.limits, self._model_lock = limits, model_lock
        self.pool = KeyPool()
        self.prefixes = Prefixes(self.pool, limits.slot_bytes)
        self._arrived: deque[Job] = deque()
        self._jobs: list[Job] = []
        self._spent: dict[Turn, int] = {}
        self._changed = threading.Condition()
        self._stepper: int | None = None

    def submit(self, job: Job) -> None:
        self._arrived.append(job)

    def run_until(self, is_ready: Callable[[], bool]) -> None:
        while not is_ready():
            with self._stepping(is_ready) as needed:
                if needed:
                    self._step()

    def step(self) -> int:
        """Take one step. Returns how many prompts it finished."""
        with self._stepping(lambda: False):
            return self._step()

    def tidy(self, empty_cache: bool = False) -> None:
        """Free what ended requests hold, now and not at the next step."""
        with self._stepping(lambda: not empty_cache and self._stepper is not None) as needed:
            if needed:
                self._sweep()
            if empty_cache:
                self.prefixes.shrink(0)

    @contextmanager
    def _stepping(self, is_ready: Callable[[], bool]) -> Iterator[bool]:
        """Wait for the turn to step, unless another thread's steps do the work first."""
        thread = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: self._stepper in (None, thread) or is_ready())
            outer, needed = self._stepper, self._stepper in (None, thread) and not is_ready()
            if needed:
                self._stepper = thread
        if not needed:
            yield False
            return
        try:
            with self._model_lock:
                yield True
        finally:
            with self._changed:
                self._stepper = outer
                self._changed.notify_all()

    def _step(self) -> int:
        self._sweep()
        if not (turns := self._turns()):
            return 0
        least = min((self._spent[turn] for turn in turns if turn in self._spent), default=0)
        self._spent = {turn: self._spent.get(turn, least) for turn in turns}
        kind, _ = turn = min(turns, key=self._spent.__getitem__)
        step, jobs = Step(kind, self.pool), [job for job in self._jobs if job.kind == kind]
        if turn[1]:
            self._add_prompts(step, turns[turn])
        prompts = len(step.complete)
        for seat in (seat for job in jobs for seat in job.decoding if not seat.is_paused):
            step.add(seat, 0)
        self._spent[turn] += (step.tokens + _PASS_COST) * max(kind.depth, 1) * (2 if turn[1] else 1)
        try:
            step.run()
            self._extend(step.sampled)
        except BaseException as error:
            # Ctrl-C, say. Some may have lost a token, and none may wait for it for ever.
            lost = error if isinstance(error, Exception) else InterruptedError("Interrupted.")
            for seat in step.complete:
                seat.request.end(lost)
            raise
        self._sweep()
        # The pool is given back only when it is empty, and may have grown past what memory holds.
        if step.has_failed or (not self._jobs and self.pool.spare_slots > 2 * self.limits.slots):
            self.prefixes.shrink(0)
        return prompts

    def _sweep(self) -> None:
        while self._arrived:
            self._jobs.append(job := self._arrived.popleft())
            job.seat(self.prefixes)
        for job in self._jobs:
            job.sweep(self.prefixes)
        self._jobs = [job for job in self._jobs if job.waiting or job.decoding]

    def _turns(self) -> dict[Turn, list[Job]]:
        turns, slots = defaultdict(list), self.limits.slots
        is_full = (
            sum(s.own_tokens for job in self._jobs for s in job.decoding) > _JOBS_AT_ONCE * slots
        )
        for job in self._jobs:
            must_wait = is_full and job.waiting and job.waiting[0].own_tokens > slots // 16
            if job.waiting and self._has_room(job.decoding) and not must_wait:
                turns[job.kind, True].append(job)
            elif not all(seat.is_paused for seat in job.decoding):
                turns[job.kind, False].append(job)
        return turns

    def _has_room(self, decoding: list[Seat]) -> bool:
        rows = self.limits.rows if decoding and decoding[0].kind.lane.together else 1
        return len(decoding) < rows and sum(s.own_tokens for s in decoding) < self.limits.slots

    def _add_prompts(self, step: Step, jobs: list[Job]) -> None:
        """The oldest job is sure of a quarter of the step. Then the shortest go first."""
        alone = len(self._jobs) == 1 and len(jobs[0].requests) > 1
        size = self.limits.step_tokens if alone else self.limits.shared_step_tokens
        by_length = sorted(jobs, key=lambda job: job.waiting[0].tokens_left + 64 * len(job.waiting))
        for job, room in [(jobs[0], size // 4), *((job, size) for job in by_length)]:
            replying = list(job.decoding)
            for seat in job.waiting:
                if seat.request.ended or seat.request.reply:
                    continue
                if step.tokens >= room or not self._has_room(replying) or not step.add(seat, room):
                    break
                replying += [seat] if seat.request.limit else []

    def _extend(self, sampled: list[tuple[Seat, int]]) -> None:
        going = []
        for seat, token in sampled:
            if token in seat.sampler.stop_ids:
                seat.request.end()
            elif not seat.request.ended:
                seat.request.reply.append(token)
                seat.leaf.ids, seat.is_paused = np.append(seat.leaf.ids, token), True
                going.append(seat)
        # A stop rule may itself call the model, so all is in order before any is asked.
        for seat in going:
            request = seat.request
            try:
                settled = request.is_settled is not None and request.is_settled(request.reply)
            except Exception as error:
                request.end(error)
                continue
            seat.is_closing = settled or len(request.reply) >= request.limit
            if seat.is_closing and not request.observes_reply:
                request.end()
        for seat in going:
            seat.is_paused = False
