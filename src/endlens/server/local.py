"""Replies from the guard's own model. Requests in progress share its passes."""

import asyncio
import time

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from endlens.guard import Guard, Reply, Work
from endlens.model import Sampling
from endlens.server.answers import completion
from endlens.server.body import parse_object
from endlens.server.driver import Driver, require_within
from endlens.server.failures import ApiError
from endlens.server.gate import Exchange
from endlens.server.parameters import ChatParameters
from endlens.server.settings import Settings
from endlens.server.workers import Worker


class Local:
    def __init__(
        self,
        guard: Guard,
        settings: Settings,
        text_thread: Worker,
        driver: Driver,
    ) -> None:
        self._guard, self._settings = guard, settings
        self._text_thread, self._driver = text_thread, driver
        self._generating = asyncio.Semaphore(settings.max_generating)  # each holds a cache
        self._name, self._started = guard.detector.model.name, int(time.time())

    async def models(self, request: Request) -> Response:
        model = {"id": self._name, "object": "model", "created": self._started}
        return JSONResponse({"object": "list", "data": [model | {"owned_by": "endlens"}]})

    async def chat(self, request: Request) -> Response:
        exchange: Exchange = request.state.exchange
        parameters, work = await self._text_thread.run(lambda: self._prepare(exchange.body))
        include_usage = bool(parameters.stream_options.include_usage)
        await exchange.cleanup.enter_async_context(self._generating)
        exchange.cleanup.callback(work.close)
        pieces = self._driver.pieces(work)
        return await completion(exchange, self._name, pieces, parameters.stream, include_usage)

    def _prepare(self, body: bytes) -> tuple[ChatParameters, Work[Reply]]:
        parameters = ChatParameters.of(parse_object(body))
        [case] = self._guard.cases([parameters.messages])
        require_within(self._settings.max_prompt_tokens, [case])
        limit = self._reply_limit(parameters, len(case.located.tokens))
        sampling = Sampling(parameters.temperature, parameters.top_p, parameters.seed)
        work = self._guard.replying(case, limit, sampling, parameters.stop, parameters.cache_salt)
        return parameters, work

    def _reply_limit(self, parameters: ChatParameters, prompt_tokens: int) -> int:
        context, most = self._guard.model.context_length, self._settings.max_reply_tokens
        room = min(context - prompt_tokens, most)
        asked = parameters.max_completion_tokens or parameters.max_tokens
        if (asked or 1) > room:
            message = (
                f"The reply can have at most {room:,} tokens: the prompt takes {prompt_tokens:,} "
                f"of a context of {context:,}, and this server's limit is {most:,}."
            )
            name = "max_tokens" if parameters.max_tokens else "max_completion_tokens"
            raise ApiError(400, "context_length_exceeded", message, name if asked else "messages")
        return asked or room
