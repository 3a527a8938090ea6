"""What an operator sees: a log line for each request, and Prometheus's metrics. Neither holds a request's text."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .responses import Usage

request_log = logging.getLogger("kimi_hf.serving.requests")

_SECONDS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000)
_SECONDS_A_TOKEN = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10)
_POLLED = ("/health", "/metrics")  # which would fill the log
_GAUGES = {
    "running": ("running_replies", "Replies that the model is working on"),
    "waiting": ("waiting_replies", "Replies that wait for a place in the batch"),
    "stalled": ("pass_seconds", "For how long the present forward pass has run"),
    "cold_share": ("cold_expert_share", "The share of the experts' uses that were not served from a device's memory"),
}


@dataclass
class Record:
    """What is known of one request so far. Times are those of `time.monotonic`."""

    start: float = field(default_factory=time.monotonic)
    first_token: float | None = None
    status: int = 500
    caller: str | None = None
    model: str | None = None
    usage: Usage | None = None
    finish: str | None = None


class Monitor:
    def __init__(self, status: Callable[[], Any]) -> None:
        """`status` gives the engine's status, or None while the model loads."""
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        own: dict[str, Any] = {"namespace": "kimi_hf", "registry": self.registry}
        self._requests = Counter("requests", "Requests that have ended", ("path", "status"), **own)
        self._tokens = [Counter(f"{kind}_tokens", f"Tokens that count as {kind}", **own) for kind in Usage._fields]
        self._wait = Histogram("first_token_seconds", "From a request to its first token", buckets=_SECONDS, **own)
        self._duration = Histogram("request_seconds", "From a request to its last token", buckets=_SECONDS, **own)
        self._pace = Histogram("token_seconds", "A request's mean time for a token", buckets=_SECONDS_A_TOKEN, **own)

        def reader(name: str) -> Callable[[], float]:
            return lambda: math.nan if (value := getattr(status(), name, None)) is None else value

        for name, (metric, meaning) in _GAUGES.items():
            Gauge(metric, meaning, **own).set_function(reader(name))

    def count(self, record: Record, usage: Usage) -> None:
        """Counts tokens as they come, since a reply may take an hour."""
        for counter, before, now in zip(self._tokens, record.usage or Usage(0, 0, 0, 0), usage, strict=True):
            counter.inc(max(0, now - before))
        record.usage = usage
        if usage.completion and record.first_token is None:
            record.first_token = time.monotonic()
            self._wait.observe(record.first_token - record.start)

    def end(self, record: Record, path: str) -> None:
        now = time.monotonic()
        self._requests.labels(path, record.status).inc()
        fields: dict[str, Any] = {"status": record.status, "key": record.caller, "model": record.model}
        if record.usage is not None:
            self._duration.observe(now - record.start)
            fields |= record.usage._asdict() | {"finish": record.finish}
            if record.first_token is not None:
                fields["first_token"] = f"{record.first_token - record.start:.2f}s"
                if record.usage.completion > 1:
                    self._pace.observe((now - record.first_token) / (record.usage.completion - 1))
        fields["total"] = f"{now - record.start:.2f}s"
        request_log.info("%s %s", path, " ".join(f"{name}={x}" for name, x in fields.items() if x is not None))


class Recording:
    """Middleware that gives each request a `request.state.record`, and hands it to the monitor at the end."""

    def __init__(self, app: ASGIApp, monitor: Monitor) -> None:
        self.app, self.monitor = app, monitor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def noting(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
            await send(message)

        record = scope.setdefault("state", {})["record"] = Record()
        try:
            await self.app(scope, receive, noting)
        finally:
            # The route's pattern, since the path itself is the client's text.
            if (path := getattr(scope.get("route"), "path", "other")) not in _POLLED:
                self.monitor.end(record, path)
