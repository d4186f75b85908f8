"""What the server tells its operator: a line of JSON for each verdict and request, and metrics."""

import json
import logging
from contextvars import ContextVar
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from endlens.guard import Verdict
from endlens.server.failures import ApiError

log = logging.getLogger(__name__)
request_id: ContextVar[str] = ContextVar("request_id")

_ROUTES = ("/v1/chat/completions", "/v1/moderations", "/v1/models", "/health", "/metrics")
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Records:
    def __init__(self, log_text: bool) -> None:
        self._log_text = log_text
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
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
        self.in_progress = Gauge(
            "endlens_requests_in_progress", "Requests waiting or running.", registry=registry
        )
        self.batch_size = Histogram(
            "endlens_screening_batch_size",
            "Prompts screened together.",
            buckets=(1, 2, 4, 8, 16, 32, 64),
            registry=registry,
        )

    def verdict(self, verdict: Verdict) -> None:
        outcome = "error" if verdict.error else "flagged" if verdict.flagged else "passed"
        self._verdicts.labels(verdict.stage, outcome).inc()
        fields = verdict.to_dict()
        if not self._log_text:
            del fields["span"]
        self._log("verdict", fields)

    def request(self, path: str, status: int, seconds: float, error: ApiError | None) -> None:
        route = path if path in _ROUTES else "other"  # a path is the sender's text, and unbounded
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)
        if route in ("/health", "/metrics") and status == 200:
            return
        fields = {"route": route, "status": status, "seconds": round(seconds, 3)}
        if error:
            fields |= {"code": error.code} | ({"message": str(error)} if self._log_text else {})
        self._log("request", fields)

    def _log(self, event: str, fields: dict[str, Any]) -> None:
        log.info("%s", json.dumps({"event": event, "id": request_id.get(), **fields}))
