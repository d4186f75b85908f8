"""vLLM's server with the guard inside. If this layer is absent, the scheduler blocks everything."""

import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, contextmanager
from functools import partial
from typing import Any

import anyio
from fastapi import Request, Response
from prometheus_client import REGISTRY
from pydantic import TypeAdapter
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.exceptions import VLLMValidationError

from endlens.errors import EndlensError
from endlens.prompts.messages import Prompt
from endlens.prompts.requests import alone
from endlens.scoring import Judge
from endlens.server.answers.moderation import moderation
from endlens.server.body import parse_object
from endlens.server.exchange import Exchange
from endlens.server.failures import ApiError
from endlens.server.gate import require_key
from endlens.server.parameters import ModerationParameters
from endlens.server.records import Records
from endlens.server.settings import Settings
from endlens.server.workers import Worker
from endlens.vllm.hearings import Errand, Hearing
from endlens.vllm.marks import KEY
from endlens.vllm.seam import front
from endlens.vllm.visits import Visit, current

log = logging.getLogger("endlens.server")

VARIABLE = "ENDLENS_VLLM_SETTINGS"
"""By which the command tells each of vLLM's server processes its settings."""
SETTINGS = TypeAdapter(tuple[Settings, bool])


class Layer:
    """For `--middleware`. It wraps the engine's client as the server starts."""

    def __init__(self, app: ASGIApp) -> None:
        logging.basicConfig(format="endlens: %(message)s")
        log.setLevel(logging.INFO)
        self._app = app
        self._settings, self._trust_system = SETTINGS.validate_json(os.environ[VARIABLE])
        self._records = Records(self._settings, REGISTRY, is_alone=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._start(scope["app"])
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if path.startswith("/metrics") and self._settings.metrics_key:
            try:
                require_key(request, self._settings.metrics_key)
            except ApiError as error:
                return await error.response()(scope, receive, send)
        if request.method != "POST":
            return await self._app(scope, receive, send)
        visit, started = Visit(path, Exchange.of(request.headers), self._settings), time.monotonic()
        visit.exchange.guard, entered = self._guarded.desk.judge.digest, current.set(visit)
        try:
            with self._records.in_progress.track_inprogress():
                await self._app(scope, partial(visit.receive, receive), partial(visit.send, send))
        except Exception as error:
            visit.exchange.fail(error)
            raise
        finally:
            self._records.request(path, time.monotonic() - started, visit.exchange)
            current.reset(entered)

    async def _start(self, app: Any) -> None:
        engine = app.state.engine_client
        try:
            judge = Judge.load(engine.vllm_config.additional_config[KEY]["guard"])
            self._guarded = _Guarded(engine, judge, self._settings, self._trust_system)
            await self._guarded.run(self._guarded.desk.checking())
        except Exception as error:  # uvicorn would take it for an app with no start-up, and serve
            is_ours = isinstance(error, EndlensError)
            log.error("%s", error, exc_info=not is_ours)
            engine.shutdown()
            os._exit(getattr(error, "exit_code", 1))
        app.post("/v1/moderations")(self._guarded.moderations)
        log.info("Guard %s is inside vLLM, and its reference states match.", judge.digest)


class _Guarded:
    """Takes the place of three methods: two that make prompts, and the one that generates."""

    def __init__(self, engine: Any, judge: Judge, settings: Settings, trust_system: bool) -> None:
        self.desk = front.open_desk(engine, judge, settings.monitor, trust_system)
        self._engine, self._text_thread, renderer = engine, Worker("text"), engine.renderer
        self._render_chat, renderer.render_chat_async = renderer.render_chat_async, self._chats
        self._render, renderer.render_cmpl_async = renderer.render_cmpl_async, self._texts
        self._generate, engine.generate = engine.generate, self._replies

    async def run(self, errands: Iterator[Errand], salt: str | None = None) -> None:
        for errand in errands:
            sent = front.request_of(errand, {"cache_salt": salt}, None)
            async for _ in self._generate(*sent, f"{KEY}-{errand.mark.ticket}"):
                pass

    async def moderations(self, request: Request) -> Response:
        visit, body = current.get(), await request.body()
        with _refusing(visit):
            given = ModerationParameters.of(parse_object(body))
            hearings = await self._text_thread.run(
                lambda: [Hearing(self.desk, each, lambda _: None) for each in given.prompts]
            )
        async with anyio.create_task_group() as tasks:
            for hearing in hearings:
                tasks.start_soon(
                    self.run, hearing.errands(given.cache_salt, None), given.cache_salt
                )
        verdicts = visit.exchange.verdicts = [each.verdict for each in hearings if each.verdict]
        return moderation(visit.exchange, verdicts, self.desk.judge, visit.settings)

    async def _chats(self, chats: Sequence[Any], params: Any, *args: Any, **kwargs: Any) -> Any:
        renderer = self._engine.renderer
        hearings = await self._hearings(
            chats, lambda c, text: front.chat_of(renderer, c, params, text)
        )
        if hearings is None:
            return await self._render_chat(chats, params, *args, **kwargs)
        prompts = await self._render(list(map(front.tokens_of, hearings)), *args, **kwargs)
        return [each.messages for each in hearings], front.carrying(prompts, hearings)

    async def _texts(self, texts: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        hearings = await self._hearings(texts, lambda t, text: alone(front.text_of(t), text), True)
        prompts = await self._render(texts, *args, **kwargs)
        return prompts if hearings is None else front.carrying(prompts, hearings)

    async def _hearings(
        self, given: Sequence[Any], read: Callable[[Any, str], Prompt], is_raw: bool = False
    ) -> list[Hearing] | None:
        """None for what is not judged: in a trial, or on a route that only counts tokens."""
        visit = current.get(None)
        if visit is None or not visit.generates or visit.exchange.unjudged:
            return None

        def prepare() -> list[Hearing]:
            beside, record = visit.other_text, visit.exchange.verdicts.append
            return [Hearing(self.desk, read(each, beside), record, is_raw) for each in given]

        with _refusing(visit):
            visit.hearings = await self._text_thread.run(prepare)
            return visit.hearings
        return None

    async def _replies(
        self, prompt: Any, sampling_params: Any, request_id: str, **options: Any
    ) -> AsyncIterator[Any]:
        visit, params = current.get(), sampling_params
        if (hearing := front.hearing_of(prompt, params)) is None:
            with _refusing(visit):
                visit.refuse()
            hearing = Hearing(self.desk, None, lambda _: None)
        outlet, visit.choices = front.Outlet(self.desk, params, visit.settings.refusal), params.n
        errands = hearing.errands(prompt.get("cache_salt"), front.reply_limit(self._engine, params))

        def passing(output: Any) -> Iterator[Any]:
            if any(choice.finish_reason for choice in output.outputs):
                hearing.hear_reply()
                visit.has_ending = True
            for piece in outlet.passing(output):
                visit.is_blocked |= outlet.has_blocked
                yield piece

        first, rest, errand = front.blocked(request_id, prompt, params), None, next(errands, None)
        async with AsyncExitStack() as streams:
            # A verdict is logged even if its sender leaves before the reply has ended.
            streams.callback(hearing.hear_reply)
            streams.callback(lambda: errand and errand.reports and next(errands, None))
            while errand:
                sent = front.request_of(errand, prompt, params)
                given = options if errand.mark.purpose == "reply" else {}
                stream = self._generate(*sent, request_id, **given)
                output = await anext(await streams.enter_async_context(aclosing(stream)))
                done, errand = errand, next(errands, None)
                if done is hearing.answer:
                    first, rest = output, stream
                else:
                    await stream.aclose()
            for piece in passing(first):
                yield piece
            if rest:
                async for output in rest:
                    for piece in passing(output):
                        yield piece


@contextmanager
def _refusing(visit: Visit) -> Iterator[None]:
    try:
        with visit.refusing():
            yield
    except ApiError as error:  # vLLM would log any other kind as a fault of its own
        raise VLLMValidationError(str(error)) from None
