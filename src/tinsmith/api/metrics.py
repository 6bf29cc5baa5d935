"""The server's figures, for Prometheus and for the dashboard. They are totals, and name no user or run."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

import prometheus_client as prometheus
import psutil
from fastapi import APIRouter, Response
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tinsmith.api.call import PREFIX, Caller, reply
from tinsmith.engine import Engine

router = APIRouter()
prometheus.disable_created_metrics()
_HTTP = prometheus.CollectorRegistry()
_REQUESTS = prometheus.Counter(
    "tinsmith_http_requests", "Answered requests.", ["method", "route", "status"], registry=_HTTP
)
_SECONDS = prometheus.Histogram(
    "tinsmith_http_request_seconds",
    "From a request's headers to the end of its response.",
    ["method", "route"],
    buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10, 60),
    registry=_HTTP,
)


class MeasureRequests:
    """Middleware that counts and times HTTP requests.

    It is plain ASGI, because Starlette's own base class costs a task and a queue for each request.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._series: dict[tuple[str, str, int], tuple[prometheus.Counter, prometheus.Histogram]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        status = 500

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        finally:
            self._record(scope, status, time.perf_counter() - started)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        """Labels come from the route's pattern, so that nothing a client sends can make a new series."""
        route = scope.get("route")
        method = scope["method"]
        if route and method in route.methods:
            path = route.path
        else:
            method = path = "other"
        labels = (method, path, status)
        if labels not in self._series:
            self._series[labels] = _REQUESTS.labels(*labels), _SECONDS.labels(method, path)
        count, latency = self._series[labels]
        count.inc()
        latency.observe(seconds)


@dataclass(frozen=True)
class _Figures:
    """A Prometheus collector of values that have already been read.

    A figure that a base model has is given for each of them under a label, and not in total as well.
    """

    totals: dict[str, float]
    by_base_model: dict[str, dict[str, float]]

    def collect(self) -> Iterator[Metric]:
        for name, total in self.totals.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            title = f"{name.replace('_', ' ').capitalize()}."
            parts = {base: figures[name] for base, figures in self.by_base_model.items() if name in figures}
            if not parts:
                yield kind(f"tinsmith_{name}", title, value=total)
                continue
            family = kind(f"tinsmith_{name}", title, labels=["base_model"])
            for base, value in parts.items():
                family.add_metric([base], value)
            yield family


def _host_memory() -> int:
    server = psutil.Process()
    total = 0
    for process in (server, *server.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


async def _read(engine: Engine) -> _Figures:
    host_memory = await asyncio.to_thread(_host_memory)
    totals = {"host_memory_bytes": host_memory, "ready": int(engine.ready), **engine.stats()}
    by_base_model = {}
    if engine.bases.several:
        for runtime in engine.bases:
            by_base_model[runtime.name] = {"ready": int(engine.is_ready(runtime)), **runtime.stats()}
    return _Figures(totals, by_base_model)


@router.get("/metrics")
async def metrics(call: Caller) -> Response:
    text = prometheus.generate_latest(await _read(call.engine)) + prometheus.generate_latest(_HTTP)
    return Response(text, media_type="text/plain; version=0.0.4")


@router.get(f"{PREFIX}/stats")
async def stats(call: Caller) -> Response:
    figures = await _read(call.engine)
    if figures.by_base_model:
        return reply({**figures.totals, "base_models": figures.by_base_model})
    return reply(figures.totals)
