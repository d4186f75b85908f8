"""Replies from an engine, which sees a request only once all of its text has passed."""

from typing import Any

from fastapi import Request, Response

from endlens.fitting import Case
from endlens.guard import Guard, Reply
from endlens.server.answers import Pieces, completion
from endlens.server.body import parse_object
from endlens.server.driver import Driver, require_within
from endlens.server.failures import ApiError
from endlens.server.gate import Exchange
from endlens.server.relay import Relay
from endlens.server.settings import Settings
from endlens.server.texts import encode_request
from endlens.server.workers import Worker


class Upstream:
    def __init__(
        self,
        guard: Guard,
        settings: Settings,
        text_thread: Worker,
        driver: Driver,
        relay: Relay,
    ) -> None:
        self._guard, self._settings = guard, settings
        self._text_thread, self._driver, self._relay = text_thread, driver, relay

    async def models(self, request: Request) -> Response:
        return await self._relay.forward(request, "/v1/models")

    async def chat(self, request: Request) -> Response:
        exchange: Exchange = request.state.exchange
        fields, encoded = await self._text_thread.run(lambda: self._prepare(exchange.body))
        flagged = [
            verdict
            for verdict in await self._driver.result(
                self._guard.screening(encoded, fields.get("cache_salt"))
            )
            if verdict.flagged
        ]
        if not flagged or self._guard.monitor:
            return await self._relay.forward(request, "/v1/chat/completions")
        blocked = _only(Reply("", "content_filter", flagged[0], len(encoded[0].located.tokens), 0))
        model = fields.get("model") or self._guard.detector.model.name
        include_usage = bool((fields.get("stream_options") or {}).get("include_usage"))
        return await completion(exchange, model, blocked, bool(fields.get("stream")), include_usage)

    def _prepare(self, body: bytes) -> tuple[dict[str, Any], list[Case]]:
        fields = parse_object(body)
        # These shape the answer to a blocked request. The engine checks the rest.
        for name, kind in (("model", str), ("stream", bool), ("stream_options", dict)):
            if not isinstance(fields.get(name), kind | None):
                raise ApiError(400, "invalid_value", f"'{name}' has the wrong type.", name)
        encoded = encode_request(self._guard, fields)
        require_within(self._settings.max_prompt_tokens, encoded)
        return fields, encoded


async def _only(reply: Reply) -> Pieces:
    yield reply
