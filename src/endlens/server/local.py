"""Replies from the guard's own model. Requests in progress share its passes."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from endlens.errors import ModelError
from endlens.guard import Guard, Reply, Work
from endlens.model import Sampling
from endlens.prompts.requests import chat_of
from endlens.server.answers import choices, responses
from endlens.server.answers.common import Form, Pieces
from endlens.server.body import parse_object
from endlens.server.exchange import Exchange
from endlens.server.failures import ApiError
from endlens.server.parameters import (
    ChatParameters,
    CompletionParameters,
    Generating,
    ResponseParameters,
)
from endlens.server.station import Station

P = TypeVar("P", bound=Generating)


class Local:
    def __init__(self, station: Station) -> None:
        if not station.guard.model.encoder.has_template:
            raise ModelError("This model has no chat template, so it can't answer chat requests.")
        self._station, self._started = station, int(time.time())
        self._generating = asyncio.Semaphore(station.settings.max_generating)  # each holds its keys

    async def models(self, request: Request) -> Response:
        name = self._station.guard.detector.model.name
        model = {"id": name, "object": "model", "created": self._started, "owned_by": "endlens"}
        return JSONResponse({"object": "list", "data": [model]})

    async def chat(self, request: Request) -> Response:
        form, [pieces] = await self._begin(request, ChatParameters, self._reply)
        return await choices.chat_completion(form, pieces)

    async def responses(self, request: Request) -> Response:
        form, [pieces] = await self._begin(request, ResponseParameters, self._reply)
        return await responses.response(form, pieces)

    async def completions(self, request: Request) -> Response:
        return await choices.completion(
            *await self._begin(request, CompletionParameters, self._continuations)
        )

    async def _begin(
        self, request: Request, kind: type[P], works_of: Callable[[Guard, P], list[Work[Reply]]]
    ) -> tuple[Form, list[Pieces]]:
        exchange: Exchange = request.state.exchange
        station, guard = self._station, self._station.guard
        exchange.guard = guard.detector.digest

        def prepare() -> tuple[P, list[Work[Reply]]]:
            parameters = kind.of(parse_object(exchange.body))
            return parameters, works_of(guard, parameters)

        parameters, works = await station.text_thread.run(prepare)
        await exchange.cleanup.enter_async_context(self._generating)
        for work in works:
            exchange.cleanup.callback(work.close)
        usage = bool(parameters.stream_options.include_usage)
        form = Form(exchange, station.settings, guard.detector.model.name, parameters.stream, usage)
        return form, list(map(station.driver.pieces, works))

    def _reply(self, guard: Guard, given: ChatParameters | ResponseParameters) -> list[Work[Reply]]:
        [case] = self._station.cases(guard, [chat_of(dict(given))])
        limit = self._reply_limit(guard, given, len(case.located.tokens))
        return [guard.replying(case, limit, _sampling(given), given.stop, given.cache_salt)]

    def _continuations(self, guard: Guard, given: CompletionParameters) -> list[Work[Reply]]:
        return [
            guard.continuing(case, text, limit, _sampling(given), given.stop, given.cache_salt)
            for text, case in zip(
                given.prompts, self._station.cases(guard, given.prompts), strict=True
            )
            for limit in [self._reply_limit(guard, given, len(case.located.tokens))]
        ]

    def _reply_limit(self, guard: Guard, given: Generating, prompt_tokens: int) -> int:
        context, most = guard.model.context_length, self._station.settings.max_reply_tokens
        room, (name, asked) = min(context - prompt_tokens, most), given.limit
        if (asked or 1) > room:
            message = (
                f"The reply can have at most {room:,} tokens: the prompt takes {prompt_tokens:,} "
                f"of a context of {context:,}, and this server's limit is {most:,}."
            )
            raise ApiError(400, "context_length_exceeded", message, name if asked else None)
        return asked or room


def _sampling(given: Generating) -> Sampling:
    return Sampling(given.temperature, given.top_p, given.seed)
