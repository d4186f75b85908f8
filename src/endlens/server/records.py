"""What the server tells its operator: a line of JSON for each request, and metrics."""

import json
import logging
import math
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from endlens.guard import Verdict
from endlens.server.exchange import Exchange
from endlens.server.settings import Settings

log = logging.getLogger(__name__)

CLIENT_LEFT = 499
_ROUTES = (
    *("/v1/chat/completions", "/v1/responses", "/v1/completions", "/v1/embeddings"),
    *("/v1/messages", "/v1/moderations", "/v1/models", "/health", "/metrics"),
)
_MARGINS = (-12, -8, -6, -4, -3, -2, -1, -0.5, 0, 0.5, 1, 2, 4, 8)
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Records:
    def __init__(self, settings: Settings, registry: CollectorRegistry, is_alone: bool) -> None:
        """`is_alone` says that the operator is the only sender."""
        self._log_text, self.registry = settings.log_text, registry
        # A sender who can read the histogram can work out the score of each request.
        is_private = settings.metrics_key or settings.show_scores or is_alone
        self._requests = Counter(
            "endlens_requests", "Requests that ended.", ["route", "status"], registry=registry
        )
        self._seconds = Histogram(
            "endlens_request_seconds",
            "Time to a request's last byte.",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._verdicts = Counter(
            "endlens_verdicts", "Verdicts given.", ["stage", "outcome"], registry=registry
        )
        self._margins = Histogram(
            "endlens_score_margin",
            "A prompt's score less the threshold. Above 0 is flagged.",
            buckets=_MARGINS,
            registry=registry if is_private else None,
        )
        self.in_progress = Gauge(
            "endlens_requests_in_progress",
            "Requests waiting or running.",
            registry=registry,
            multiprocess_mode="livesum",
        )
        self.batch_size = Histogram(
            "endlens_screening_batch_size",
            "Prompts screened together.",
            buckets=(1, 2, 4, 8, 16, 32, 64),
            registry=registry,
        )

    def request(self, path: str, seconds: float, exchange: Exchange) -> None:
        status = exchange.status if exchange.answered and exchange.status else CLIENT_LEFT
        status = exchange.error.status if exchange.error else status  # also within a stream
        route = path if path in _ROUTES else "other"  # a path is the sender's text, and unbounded
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)
        if route in ("/health", "/metrics") and status == 200:
            return
        line = {
            "event": "request",
            "id": exchange.id,
            "request_id": exchange.callers_id,
            "guard": exchange.guard,
            "route": route,
            "status": status,
            "seconds": round(seconds, 3),
            "verdicts": list(map(self._counted, exchange.verdicts)),
        }
        if exchange.unjudged:
            line["unjudged"] = exchange.unjudged
        if error := exchange.error:
            line |= {"code": error.code} | ({"message": str(error)} if self._log_text else {})
        log.info("%s", json.dumps(line))

    def _counted(self, verdict: Verdict) -> dict[str, Any]:
        outcome = "error" if verdict.error else "flagged" if verdict.flagged else "passed"
        self._verdicts.labels(verdict.stage, outcome).inc()
        if verdict.stage == "prompt" and math.isfinite(verdict.score):
            self._margins.observe(verdict.score - verdict.threshold)
        fields = verdict.to_dict()
        if not self._log_text:
            del fields["span"]
        return fields
