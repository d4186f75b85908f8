"""The routes. There are no others, so no other route of an engine can be reached through here."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)
from starlette.exceptions import HTTPException

from endlens.fitting import Case
from endlens.server.answers.moderation import moderation
from endlens.server.body import parse_object
from endlens.server.exchange import Exchange
from endlens.server.failures import ApiError
from endlens.server.gate import Gate
from endlens.server.local import Local
from endlens.server.parameters import ModerationParameters
from endlens.server.records import Records
from endlens.server.relay import Relay
from endlens.server.settings import Settings
from endlens.server.station import LoadGuard, Station
from endlens.server.upstream import Upstream

log = logging.getLogger(__name__)


def create_app(load_guard: LoadGuard, settings: Settings) -> FastAPI:
    records = Records(settings, CollectorRegistry(), is_alone=not settings.api_key)
    ProcessCollector(registry=records.registry)
    resources = AsyncExitStack()
    station = Station(load_guard, settings, records)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with resources:
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    app.state.station = station
    app.add_middleware(Gate, settings=settings, records=records)
    replies: Local | Upstream
    if settings.upstream:
        if station.guard.detector.reply_calibration:
            log.warning("With --upstream only prompts are screened: the reply stage can't run.")
        relay = Relay(settings.upstream, settings)
        resources.push_async_callback(relay.close)
        replies = Upstream(station, relay)
        app.post("/v1/embeddings")(replies.embeddings)
    else:
        replies = Local(station)
    app.post("/v1/chat/completions")(replies.chat)
    app.post("/v1/responses")(replies.responses)
    app.post("/v1/completions")(replies.completions)
    app.get("/v1/models")(replies.models)

    @app.post("/v1/moderations")
    async def moderations(request: Request) -> Response:
        exchange: Exchange = request.state.exchange
        guard = station.guard
        exchange.guard, detector = guard.detector.digest, guard.detector

        def prepare() -> tuple[list[Case], str | None]:
            parameters = ModerationParameters.of(parse_object(exchange.body))
            return station.cases(guard, parameters.prompts), parameters.cache_salt

        verdicts = await station.driver.result(
            guard.screening(*await station.text_thread.run(prepare))
        )
        return moderation(exchange, verdicts, detector, settings)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(records.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        routes = ", ".join(r.path for r in app.routes if r.path.startswith("/v1"))  # type: ignore[attr-defined]
        message = f"{error.detail}. The routes are {routes}."
        raise ApiError(error.status_code, "unknown_route", message, headers=error.headers)

    return app
