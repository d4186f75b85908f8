"""endlens serve and vllm"""

import logging
from contextlib import suppress
from importlib.util import find_spec
from typing import Annotated, Any

from typer import Context, Option

from endlens.cli import options
from endlens.errors import ArtifactError, MissingExtraError
from endlens.server.settings import LOCAL_QUEUE, UPSTREAM_QUEUE, Settings

_EXTRA = ("fastapi", "httpx", "prometheus_client", "uvicorn")

MetricsKey = Annotated[
    str | None, Option(envvar="ENDLENS_METRICS_KEY", help="A key of its own for /metrics.")
]
Monitor = Annotated[bool, Option("--monitor", help="Record verdicts, and block nothing.")]
Refusal = Annotated[str, Option(metavar="TEXT", help="What a blocked sender reads.")]
ShowScores = Annotated[
    bool, Option("--show-scores", help="Give senders scores and spans. Only if you trust them.")
]
LogText = Annotated[
    bool, Option("--log-text", help="Also log each verdict's span and each error's message.")
]


def serve(
    guard: options.GuardFile,
    host: Annotated[str, Option(help="Any but loopback needs an API key.")] = Settings.host,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = Settings.port,
    api_key: Annotated[
        str | None, Option(envvar="ENDLENS_API_KEY", help="The key that clients must send.")
    ] = None,
    metrics_key: MetricsKey = None,
    upstream: Annotated[
        str | None, Option(metavar="URL", help="An engine that generates what passes the guard.")
    ] = None,
    upstream_key: Annotated[
        str | None, Option(envvar="ENDLENS_UPSTREAM_KEY", help="The engine's own key.")
    ] = None,
    upstream_timeout: Annotated[
        float, Option(min=0.001, help="Seconds for which the engine may stay silent.")
    ] = Settings.upstream_timeout,
    monitor: Monitor = False,
    trust_system: options.TrustSystem = False,
    cache_gib: Annotated[
        float, Option(min=0, help="Memory for the prefixes of earlier requests. 0 keeps none.")
    ] = 2,
    refusal: Refusal = "",
    show_scores: ShowScores = False,
    log_text: LogText = False,
    max_body_bytes: Annotated[
        int, Option(min=1, help="A larger body gets 413.")
    ] = Settings.max_body_bytes,
    max_prompt_tokens: Annotated[
        int, Option(min=1, help="A longer prompt gets 400.")
    ] = Settings.max_prompt_tokens,
    max_reply_tokens: Annotated[
        int, Option(min=1, help="The longest reply, without --upstream.")
    ] = Settings.max_reply_tokens,
    max_queue: Annotated[
        int | None,
        Option(
            min=1,
            help="Requests in progress before the next gets 429. "
            f"By default {LOCAL_QUEUE}, or {UPSTREAM_QUEUE} with --upstream.",
        ),
    ] = None,
    max_generating: Annotated[
        int, Option(min=1, help="Replies that are decoded at once, without --upstream.")
    ] = Settings.max_generating,
    drain_seconds: Annotated[
        int, Option(min=1, help="How long requests in progress may go on after SIGTERM.")
    ] = Settings.drain_seconds,
    model: options.MovedModel = None,
    device: options.Device = None,
    trust_remote_code: options.RemoteCode = False,
) -> None:
    """Serve the guard behind OpenAI's API, by itself or in front of an engine."""
    settings = Settings(
        host=host,
        port=port,
        api_key=api_key,
        metrics_key=metrics_key,
        monitor=monitor,
        upstream=upstream,
        upstream_key=upstream_key,
        upstream_timeout=upstream_timeout,
        max_body_bytes=max_body_bytes,
        max_prompt_tokens=max_prompt_tokens,
        max_reply_tokens=max_reply_tokens,
        max_queue=max_queue,
        max_generating=max_generating,
        drain_seconds=drain_seconds,
        log_text=log_text,
        show_scores=show_scores,
        refusal=refusal,
    )
    if not all(map(find_spec, _EXTRA)):
        raise MissingExtraError("endlens serve", "serve")
    from endlens.fitting import Detector
    from endlens.guard import Guard
    from endlens.server.exchange import note_verdict
    from endlens.server.run import run

    logging.getLogger("endlens.server").setLevel(logging.INFO)
    loading: dict[str, Any] = {
        "model": model,
        "device": device,
        "trust_remote_code": trust_remote_code,
    }
    behaviour = {"monitor": monitor, "trust_system": trust_system, "cache_gib": cache_gib}

    def load(in_force: Guard | None) -> Guard:
        given: dict[str, Any] = behaviour | {"on_verdict": note_verdict}
        if in_force is not None:
            with suppress(ArtifactError):  # it needs another model, or more of this one
                return Guard(in_force.model, Detector.load(guard), **given)
        return Guard.load(guard, screen_only=upstream is not None, **given | loading)

    run(load, settings)


def vllm(
    context: Context,
    guard: options.GuardFile,
    monitor: Monitor = False,
    trust_system: options.TrustSystem = False,
    refusal: Refusal = "",
    show_scores: ShowScores = False,
    log_text: LogText = False,
    metrics_key: MetricsKey = None,
) -> None:
    """Start vLLM on the guard's model, with the guard inside.

    Every other argument goes to `vllm serve`. If the model has moved, name it first.
    """
    settings = Settings(
        metrics_key=metrics_key,
        monitor=monitor,
        log_text=log_text,
        show_scores=show_scores,
        refusal=refusal,
    )
    from endlens.vllm.startup import require_version

    require_version()
    from endlens.vllm.seam.command import run

    run(guard, settings, trust_system, context.args)
