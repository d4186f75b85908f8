"""Driving a guard's work from the event loop, with the model on a thread of its own."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import closing
from typing import TypeVar
from weakref import WeakKeyDictionary

from endlens.guard import Wait, Work
from endlens.server.records import Records
from endlens.server.workers import Worker

T = TypeVar("T")


class Driver:
    def __init__(self, records: Records) -> None:
        self._records, self.model_thread = records, Worker("model")
        self._steps: WeakKeyDictionary[object, asyncio.Future[None]] = WeakKeyDictionary()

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
            step = self._steps.get(scheduler)
            if step is None or step.done():
                step = asyncio.wrap_future(self.model_thread.submit(self._step, scheduler.step))
                self._steps[scheduler] = step
            await asyncio.shield(step)

    def _step(self, step: Callable[[], int]) -> None:
        if prompts := step():
            self._records.batch_size.observe(prompts)
