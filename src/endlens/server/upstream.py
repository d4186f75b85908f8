"""Replies from an engine, which sees a request only once all of its text has passed."""

import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastapi import Request, Response

from endlens.errors import InputError
from endlens.fitting import Case
from endlens.guard import Guard, Reply
from endlens.prompts.messages import Prompt, as_text
from endlens.prompts.requests import alone, chat_of, other_text
from endlens.server.answers import choices, responses
from endlens.server.answers.common import Form, Pieces
from endlens.server.body import parse_object, require_size
from endlens.server.exchange import Exchange
from endlens.server.failures import ApiError
from endlens.server.forwarding import as_judged, require_known
from endlens.server.parameters import MAX_PROMPTS
from endlens.server.relay import Relay
from endlens.server.station import Station

Refuse = Callable[[Form, Sequence[Pieces]], Awaitable[Response]]


@dataclass
class _Prepared:
    given: dict[str, Any]
    fields: dict[str, Any]
    """As they go to the engine."""
    cases: list[Case] = field(default_factory=list)
    sources: list[list[int]] = field(default_factory=list)
    """For each message that is judged, the entries of the request that hold it."""


class Upstream:
    def __init__(self, station: Station, relay: Relay) -> None:
        self._station, self._relay = station, relay

    async def models(self, request: Request) -> Response:
        return await self._relay.forward(request, b"")

    async def embeddings(self, request: Request) -> Response:
        return await self._relay.forward(request, request.state.exchange.body)

    async def chat(self, request: Request) -> Response:
        return await self._guarded(
            request, ("messages",), lambda f, p: choices.chat_completion(f, p[0])
        )

    async def responses(self, request: Request) -> Response:
        return await self._guarded(
            request, ("input", "instructions"), lambda f, p: responses.response(f, p[0])
        )

    async def completions(self, request: Request) -> Response:
        return await self._guarded(request, ("prompt",), choices.completion)

    async def _guarded(self, request: Request, names: tuple[str, ...], refuse: Refuse) -> Response:
        """`names` are the fields that hold this route's prompt."""
        exchange: Exchange = request.state.exchange
        station, guard = self._station, self._station.guard
        exchange.guard = guard.detector.digest
        ready = await station.text_thread.run(lambda: self._prepare(guard, exchange, names))
        fields, salt = ready.fields, ready.fields.get("cache_salt")
        verdicts = await station.driver.result(guard.screening(ready.cases, salt, of_all=False))
        if flagged := next((v for v in verdicts if v.flagged and not guard.monitor), None):
            model = fields.get("model") or guard.detector.model.name
            usage = bool((fields.get("stream_options") or {}).get("include_usage"))
            form = Form(exchange, station.settings, model, bool(fields.get("stream")), usage)
            lengths = [len(case.located.tokens) for case in ready.cases]
            return await refuse(
                form, [_only(Reply("", "content_filter", flagged, n, 0)) for n in lengths]
            )
        left_out = {i for verdict in verdicts for m in verdict.left_out for i in ready.sources[m]}
        if left_out:
            _require_no_control(ready.cases[0])  # what is kept may be printed in another way
            kept = [entry for i, entry in enumerate(fields[names[0]]) if i not in left_out]
            fields = fields | {names[0]: kept}
        body = exchange.body if fields == ready.given else json.dumps(fields).encode()
        response = await self._relay.forward(request, body)
        if left_out:
            response.headers["endlens-left-out"] = ",".join(map(str, sorted(left_out)))
        return response

    def _prepare(self, guard: Guard, exchange: Exchange, names: tuple[str, ...]) -> _Prepared:
        ready = _Prepared({}, {})
        try:
            require_size(len(exchange.body), self._station.settings.max_body_bytes)
            ready.given = ready.fields = parse_object(exchange.body)
            ready.fields = as_judged(ready.given, guard.model.encoder)
            self._read(guard, ready, names)
            require_known(ready.fields, names)
        except (ApiError, InputError) as error:
            if not guard.monitor:
                raise
            exchange.unjudged = getattr(error, "code", "invalid_prompt")
        return ready

    def _read(self, guard: Guard, ready: _Prepared, names: tuple[str, ...]) -> None:
        fields = ready.fields
        # These shape the answer to a blocked request. The engine checks the rest.
        shapes = {"model": str, "stream": bool, "stream_options": dict, "cache_salt": str}
        for name, kind in shapes.items():
            if not isinstance(fields.get(name), kind | None):
                raise ApiError(400, "invalid_value", f"'{name}' has the wrong type.", name)
        if fields.get(names[0]) is None:
            raise ApiError(400, "invalid_value", f"'{names[0]}' is missing.", names[0])
        if "prompt" in names:
            ready.cases = self._station.cases(guard, _raw_prompts(fields))
            return
        others = {"messages", "input"} - {names[0]}
        chat = chat_of({name: value for name, value in fields.items() if name not in others})
        try:
            ready.cases, ready.sources = self._station.cases(guard, [chat]), chat.sources
        except InputError:
            # The engine's template may take roles, or an order, that the guard's rejects or drops.
            ready.cases = self._station.cases(guard, [alone(as_text(chat), chat.other_text)])
        _require_no_control(ready.cases[0])


def _require_no_control(case: Case) -> None:
    if case.located.tokens.has_sent_control:
        message = "The chat template would make a control string of this request's text."
        raise ApiError(400, "control_string", message)


def _raw_prompts(fields: dict[str, Any]) -> list[Prompt]:
    texts = [fields["prompt"]] if isinstance(fields["prompt"], str) else fields["prompt"]
    is_text = isinstance(texts, list) and all(isinstance(text, str) for text in texts)
    if not is_text or not 0 < len(texts) <= MAX_PROMPTS:
        message = f"'prompt' must be a string, or up to {MAX_PROMPTS}. Tokens can't be judged."
        raise ApiError(400, "unscreenable_parameter", message, "prompt")
    return [alone(text, other_text(fields)) for text in texts]


async def _only(reply: Reply) -> Pieces:
    yield reply
