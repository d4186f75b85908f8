"""Driving a guard's work from the event loop, with the model on a thread of its own."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import closing
from typing import TypeVar

from endlens.fitting import Case
from endlens.guard import Wait, Work
from endlens.server.failures import ApiError
from endlens.server.records import Records
from endlens.server.workers import Worker

T = TypeVar("T")


class Driver:
    def __init__(self, records: Records) -> None:
        self._records, self._model_thread = records, Worker("model")
        self._steps: dict[object, asyncio.Future[None]] = {}

    async def pieces(self, work: Work[T]) -> AsyncIterator[str | T]:
        """Its pieces of text, and then its result."""
        with closing(work):
            while True:
                try:
                    item = next(work)
                except StopIteration as end:
                    yield end.value
                    return
                if isinstance(item, Wait):
                    await self._until(item)
                elif item:
                    yield item

    async def result(self, work: Work[T]) -> T:
        return [each async for each in self.pieces(work)][-1]  # type: ignore[return-value]

    async def _until(self, wait: Wait) -> None:
        """A step serves every request, so all who wait share the one that is running."""
        scheduler = wait.running.scheduler
        while not wait.is_over():
            if scheduler not in self._steps:
                step = asyncio.wrap_future(self._model_thread.submit(self._step, scheduler.step))
                step.add_done_callback(lambda _: self._steps.pop(scheduler))
                self._steps[scheduler] = step
            await asyncio.shield(self._steps[scheduler])

    def _step(self, step: Callable[[], int]) -> None:
        if prompts := step():
            self._records.batch_size.observe(prompts)


def require_within(limit: int, cases: Sequence[Case]) -> None:
    if (longest := max(case.longest for case in cases)) > limit:
        message = f"A prompt has {longest:,} tokens, and this server takes {limit:,}. Shorten it."
        raise ApiError(400, "context_length_exceeded", message)
