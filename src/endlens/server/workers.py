"""Slow work, kept off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")


class Worker(ThreadPoolExecutor):
    """One thread, so jobs take turns in order, and a job cancelled before its turn never runs."""

    def __init__(self, name: str) -> None:
        super().__init__(max_workers=1, thread_name_prefix=name)

    async def run(self, job: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.submit(copy_context().run, job))
