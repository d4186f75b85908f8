"""One HTTP request to vLLM: what may be in it, and what is told of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Receive, Send

from endlens.errors import InputError
from endlens.prompts.requests import other_text
from endlens.server.answers.common import shown
from endlens.server.body import parse_object
from endlens.server.exchange import Exchange
from endlens.server.failures import ApiError
from endlens.server.forwarding import require_known
from endlens.server.settings import Settings
from endlens.vllm.edits import Editor
from endlens.vllm.hearings import Hearing

# These change only what comes back.
_OF_VLLM = (
    *("return_token_ids", "return_tokens_as_token_ids", "prompt_logprobs", "length_penalty"),
    *("spaces_between_special_tokens", "thinking_token_budget", "watermarking"),
)
ROUTES = {
    "/v1/chat/completions": ("messages",),
    "/v1/completions": ("prompt",),
    "/v1/responses": ("input", "instructions"),
    "/v1/messages": ("messages", "system", "stop_sequences", "thinking", "output_config"),
}
"""Those that generate, with the fields of their own."""

current: ContextVar["Visit"] = ContextVar("visit")


@dataclass
class Visit:
    path: str
    exchange: Exchange
    settings: Settings
    hearings: list[Hearing] = field(default_factory=list)
    other_text: str = ""
    """What reaches the model beside the messages."""
    choices: int = 1
    has_ending: bool = False
    """Whether a choice has ended. Until then a stream needs no edit."""
    is_blocked: bool = False
    has_left: bool = False
    _received: list[bytes] = field(default_factory=list)
    _start: Message | None = None
    _whole: bytes = b""

    @property
    def generates(self) -> bool:
        return self.path in ROUTES

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """What can't be judged gets a 400. A trial notes it, and goes on."""
        try:
            yield
        except (ApiError, InputError) as error:
            if not self.settings.monitor or self.path == "/v1/moderations":
                raise self.exchange.fail(error) from None
            code = getattr(error, "code", "invalid_prompt")
            self.exchange.unjudged = self.exchange.unjudged or code

    def refuse(self) -> None:
        """For a prompt that reached the engine by a way that the guard does not read."""
        message = f"The guard can't judge this request. Send text to one of {', '.join(ROUTES)}."
        raise ApiError(400, "unscreenable_request", message)

    async def receive(self, receive: Receive) -> Message:
        message = await receive()
        if self.generates and message["type"] == "http.request":
            self._received.append(message.get("body", b""))
            if not message.get("more_body"):
                with self.refusing():
                    self._read(parse_object(b"".join(self._received)))
        self.has_left |= message["type"] == "http.disconnect" and not self.exchange.answered
        return message

    async def send(self, send: Send, message: Message) -> None:
        """The headers wait for the first of the body, by when a stream's prompt is judged."""
        exchange = self.exchange
        if message["type"] == "http.response.start":
            self._start, exchange.status = message, message["status"]
            kind = MutableHeaders(scope=message).get("content-type", "")
            exchange.is_stream = kind.startswith("text/event-stream")
            return
        if exchange.answered:
            return
        body, has_more = message.get("body", b""), message.get("more_body", False)
        if not exchange.is_stream:
            self._whole += body
            if has_more:
                return
            body = self._whole
        if exchange.error and self._start:
            response = exchange.error.response()
            self._start.update(status=response.status_code, headers=response.raw_headers)
            body, has_more, exchange.is_stream = bytes(response.body), False, False
        elif self.has_ending and exchange.status == 200:
            editor = self._editor()
            body = editor.events(body) if exchange.is_stream else editor.whole(body)
        if start := self._start:
            self._start = None
            await send(self._with_headers(start, body))
        await send({"type": "http.response.body", "body": body, "more_body": has_more})
        exchange.answered = not has_more and not self.has_left

    def _read(self, fields: dict[str, Any]) -> None:
        """vLLM asks for the body only once the sender has shown its key."""
        require_known(fields, (*ROUTES[self.path], *_OF_VLLM))
        config = fields.get("output_config")
        schema = config.get("format") if isinstance(config, dict) else None
        self.other_text = other_text(fields | ({"json_schema": schema} if schema else {}))

    def _editor(self) -> Editor:
        verdicts = [
            shown(each.verdict, self.settings) if each.verdict else None for each in self.hearings
        ]
        return Editor(verdicts, self.choices, self.is_blocked, self.settings.refusal)

    def _with_headers(self, start: Message, body: bytes) -> Message:
        headers = MutableHeaders(scope=start)
        headers.setdefault("x-request-id", self.exchange.id)
        if not self.exchange.is_stream:
            headers["content-length"] = str(len(body))
        verdicts = self.exchange.verdicts
        if self.path == "/v1/chat/completions" and verdicts and verdicts[0].left_out:
            headers["endlens-left-out"] = ",".join(map(str, verdicts[0].left_out))
        return start
