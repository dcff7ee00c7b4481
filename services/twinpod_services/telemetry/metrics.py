"""Prometheus metrics. A command's processes keep theirs in one folder, so any can report all."""

from typing import Any

import prometheus_client as prometheus
from aiohttp import web
from prometheus_client import Counter, Gauge, Histogram, multiprocess, values

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_TOKEN_SECONDS = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1, 0.25, 1)


class FrontMetrics:
    def __init__(self) -> None:
        by_model = _shared(labelnames=["model"])
        self.requests = Counter(
            "requests", "Ended calls.", **_shared(labelnames=["model", "method", "outcome"])
        )
        self.in_flight = Gauge(
            "requests_in_flight", "Calls being served.", **_shared(multiprocess_mode="sum")
        )
        self.prompt_tokens = Counter("prompt_tokens", "Tokens of prompts.", **by_model)
        self.cached_tokens = Counter("cached_tokens", "Those found in the cache.", **by_model)
        self.completion_tokens = Counter("completion_tokens", "Tokens generated.", **by_model)
        self.failovers = Counter("failovers", "Choices and inputs that moved.", **by_model)
        self.first_token = Histogram(
            "first_token_seconds", "From a call to its first token.", buckets=_SECONDS, **by_model
        )
        self.per_token = Histogram(
            "per_token_seconds",
            "A call's mean time between tokens.",
            buckets=_TOKEN_SECONDS,
            **by_model,
        )
        self.engines = Gauge(
            "linked_engines", "The fewest that any worker has.", multiprocess_mode="min", **by_model
        )


class EngineMetrics:
    def __init__(self) -> None:
        level = _shared(multiprocess_mode="max")
        self.running = Gauge("engine_running", "Requests in the batch.", **level)
        self.waiting = Gauge("engine_waiting", "Requests in the queue.", **level)
        self.cache_usage = Gauge("engine_cache_usage_ratio", "The KV pages in use.", **level)
        self.preemptions = Counter(
            "engine_preemptions", "Requests that lost their pages.", **_shared()
        )
        self.drafts = Counter("engine_drafts", "Drafted tokens.", **_shared())
        self.accepted_drafts = Counter(
            "engine_accepted_drafts", "Those that were right.", **_shared()
        )
        self.queue_time = Histogram(
            "engine_queue_seconds", "A request's wait.", buckets=_SECONDS, **_shared()
        )


async def serve_metrics(request: web.Request) -> web.Response:
    registry = prometheus.CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)
    headers = {"Content-Type": prometheus.CONTENT_TYPE_LATEST}
    return web.Response(body=prometheus.generate_latest(registry), headers=headers)


def _shared(**settings: Any) -> dict[str, Any]:
    # The library looks for the folder when it is imported, which is before there is one.
    values.ValueClass = _in_files
    return {"namespace": "twinpod", "registry": None, **settings}


_in_files = values.MultiProcessValue()
