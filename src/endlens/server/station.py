"""The guard in force, and the threads that work for it."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from endlens.fitting import Case
from endlens.guard import Guard
from endlens.prompts.messages import Prompt
from endlens.server.driver import Driver
from endlens.server.failures import ApiError
from endlens.server.records import Records
from endlens.server.settings import Settings
from endlens.server.workers import Worker

log = logging.getLogger(__name__)

LoadGuard = Callable[[Guard | None], Guard]
"""Given the guard in force, if there is one, whose model it may use again."""


class Station:
    def __init__(self, load: LoadGuard, settings: Settings, records: Records) -> None:
        self.settings, self.driver, self._load = settings, Driver(records), load
        # Its own thread, so that a bad request is refused without waiting for the model.
        self.text_thread = Worker("text")
        # OpenMP slows by a third once a second thread has run torch, so loading goes there too.
        self.guard = self.driver.model_thread.submit(load, None).result()
        self._reloading = asyncio.Lock()

    async def reload(self) -> None:
        """A request in progress keeps the guard that it began with."""
        async with self._reloading:
            try:
                self.guard = await self.driver.model_thread.run(lambda: self._load(self.guard))
            except Exception as error:
                log.error("The guard was not reloaded, and the old one stays: %s", error)
            else:
                log.info("Reloaded the guard: %s", self.guard.detector.digest)

    def cases(self, guard: Guard, prompts: Sequence[Prompt]) -> list[Case]:
        cases, limit = guard.cases(prompts), self.settings.max_prompt_tokens
        if (longest := max(case.longest for case in cases)) > limit:
            message = (
                f"A prompt has {longest:,} tokens, and this server takes {limit:,}. Shorten it."
            )
            raise ApiError(400, "context_length_exceeded", message)
        return cases
