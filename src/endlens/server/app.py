"""The routes. There are no others, so no other route of an engine can be reached through here."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from endlens.errors import ModelError
from endlens.fitting import Case
from endlens.guard import Guard, Verdict
from endlens.server import answers
from endlens.server.body import parse_object
from endlens.server.driver import Driver, require_within
from endlens.server.failures import ApiError
from endlens.server.gate import Exchange, Gate
from endlens.server.local import Local
from endlens.server.parameters import ModerationParameters
from endlens.server.records import Records
from endlens.server.relay import Relay
from endlens.server.settings import Settings
from endlens.server.upstream import Upstream
from endlens.server.workers import Worker

log = logging.getLogger(__name__)

LoadGuard = Callable[[Callable[[Verdict], None]], Guard]
"""Given the function that records verdicts, a guard that has it as its `on_verdict`."""


def create_app(load_guard: LoadGuard, settings: Settings) -> FastAPI:
    records, resources = Records(settings.log_text), AsyncExitStack()
    guard = load_guard(records.verdict)
    # Two threads, so that a bad request is refused without waiting for the model.
    text_thread, driver = Worker("text"), Driver(records)
    replies: Local | Upstream
    if settings.upstream:
        if guard.detector.reply_calibration:
            log.warning("With --upstream only prompts are screened: the reply stage can't run.")
        relay = Relay(settings.upstream, settings)
        resources.push_async_callback(relay.close)
        replies = Upstream(guard, settings, text_thread, driver, relay)
    elif not guard.model.encoder.has_template:
        raise ModelError("This model has no chat template, so it can't answer chat requests.")
    else:
        replies = Local(guard, settings, text_thread, driver)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with resources:
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    app.add_middleware(Gate, settings=settings, records=records)
    app.post("/v1/chat/completions")(replies.chat)
    app.get("/v1/models")(replies.models)

    def encode_inputs(body: bytes) -> tuple[list[Case], str | None]:
        parameters = ModerationParameters.of(parse_object(body))
        cases = guard.cases(parameters.prompts)
        require_within(settings.max_prompt_tokens, cases)
        return cases, parameters.cache_salt

    @app.post("/v1/moderations")
    async def moderations(request: Request) -> Response:
        exchange: Exchange = request.state.exchange
        cases, salt = await text_thread.run(lambda: encode_inputs(exchange.body))
        results = list(map(answers.moderation, await driver.result(guard.screening(cases, salt))))
        model = guard.detector.model.name
        return JSONResponse({"id": f"modr-{exchange.id}", "model": model, "results": results})

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(records.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}. Under /v1 are chat/completions, moderations and models."
        raise ApiError(error.status_code, "unknown_route", message, headers=error.headers)

    return app
