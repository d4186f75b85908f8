"""Screening for many requests at once: those that arrive during one pass share the next."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from queue import SimpleQueue

from endlens.guard import Guard, Verdict
from endlens.model.tokens import Tokens
from endlens.server.failures import ApiError
from endlens.server.records import Records
from endlens.server.workers import Worker

_BATCH_TOKENS = 4096
"""A batch closes here, so that the first in it don't wait for a whole backlog."""


class Screener:
    def __init__(self, guard: Guard, model_thread: Worker, records: Records) -> None:
        self._guard, self._model_thread, self._records = guard, model_thread, records
        self._waiting: SimpleQueue[tuple[Tokens, Future[Verdict]]] = SimpleQueue()

    async def screen(self, encoded: Sequence[Tokens]) -> list[Verdict]:
        futures: list[Future[Verdict]] = [Future() for _ in encoded]
        for item in zip(encoded, futures, strict=True):
            self._waiting.put(item)
        self._model_thread.submit(self._screen_waiting)
        verdicts = await asyncio.gather(*map(asyncio.wrap_future, futures))
        for verdict in verdicts:
            self._records.verdict(verdict)
        return verdicts

    def _screen_waiting(self) -> None:
        encoded, futures, size = [], [], 0
        while size < _BATCH_TOKENS and not self._waiting.empty():
            tokens, future = self._waiting.get()
            if future.set_running_or_notify_cancel():  # False once its client has left
                encoded.append(tokens)
                futures.append(future)
                size += len(tokens)
        if not encoded:
            return
        self._records.batch_size.observe(len(encoded))
        try:
            verdicts = self._guard.screen_encoded(encoded)
        except Exception as error:
            for future in futures:
                future.set_exception(error)
        else:
            for future, verdict in zip(futures, verdicts, strict=True):
                future.set_result(verdict)
        if not self._waiting.empty():
            self._model_thread.submit(self._screen_waiting)


def require_within(limit: int, encoded: Sequence[Tokens]) -> None:
    if (longest := max(map(len, encoded))) > limit:
        message = f"A prompt has {longest:,} tokens, and this server takes {limit:,}. Shorten it."
        raise ApiError(400, "context_length_exceeded", message)
