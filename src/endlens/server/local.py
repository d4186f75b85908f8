"""Replies from the guard's own model. Requests take turns, a token at a time."""

import asyncio
import time

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from endlens.guard import Guard, ReplyStream
from endlens.server.answers import Pieces, completion
from endlens.server.body import parse_object
from endlens.server.failures import ApiError
from endlens.server.gate import Exchange
from endlens.server.parameters import ChatParameters
from endlens.server.screening import require_within
from endlens.server.settings import Settings
from endlens.server.workers import Worker


class Local:
    def __init__(
        self,
        guard: Guard,
        settings: Settings,
        text_thread: Worker,
        model_thread: Worker,
    ) -> None:
        self._guard, self._settings = guard, settings
        self._text_thread, self._model_thread = text_thread, model_thread
        self._generating = asyncio.Semaphore(settings.max_generating)  # each holds a cache
        self._name, self._started = guard.detector.model.name, int(time.time())

    async def models(self, request: Request) -> Response:
        model = {"id": self._name, "object": "model", "created": self._started}
        return JSONResponse({"object": "list", "data": [model | {"owned_by": "endlens"}]})

    async def chat(self, request: Request) -> Response:
        exchange: Exchange = request.state.exchange
        parameters, stream = await self._text_thread.run(lambda: self._prepare(exchange.body))
        include_usage = bool(parameters.stream_options.include_usage)
        await exchange.cleanup.enter_async_context(self._generating)
        # On the model's thread, so that it follows a step that is still running.
        exchange.cleanup.callback(self._model_thread.submit, stream.close)
        pieces = self._pieces(stream)
        return await completion(exchange, self._name, pieces, parameters.stream, include_usage)

    def _prepare(self, body: bytes) -> tuple[ChatParameters, ReplyStream]:
        parameters = ChatParameters.of(parse_object(body))
        conversation = parameters.conversation
        [tokens] = self._guard.model.encoder.encode([conversation])
        screened = self._guard.encode([conversation])  # longer, if the template drops a field
        require_within(self._settings.max_prompt_tokens, [tokens, *screened])
        return parameters, self._guard.stream(
            conversation,
            self._reply_limit(parameters, len(tokens)),
            temperature=parameters.temperature,
            top_p=parameters.top_p,
            seed=parameters.seed,
            stop=parameters.stop,
        )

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

    async def _pieces(self, stream: ReplyStream) -> Pieces:
        while (piece := await self._model_thread.run(stream.step)) is not None:
            if piece:
                yield piece
        assert stream.reply is not None
        yield stream.reply
