"""Every call gets a ticket at the door. However the call ends, its ticket is accounted for."""

import asyncio
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from twinpod_services.errors import CallError
from twinpod_services.security.keys import Keys
from twinpod_services.telemetry.logs import usage_log
from twinpod_services.telemetry.metrics import FrontMetrics
from twinpod_services.telemetry.traces import Traces


@dataclass(slots=True)
class Ticket:
    """Whoever learns one of these facts writes it here."""

    method: str
    id: str = field(default_factory=lambda: uuid4().hex)
    tenant: str = ""  # stands for the caller's key
    traceparent: str = ""
    model: str = ""
    outcome: str = "OK"
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    failovers: int = 0
    began_at: float = field(default_factory=time.monotonic)
    first_token_at: float | None = None
    per_token_seconds: float | None = None

    def usage(self) -> dict[str, Any]:
        first = self.first_token_at
        return {
            "request_id": self.id,
            "method": self.method,
            "model": self.model,
            "tenant": self.tenant,
            "outcome": self.outcome,
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "completion_tokens": self.completion_tokens,
            "failovers": self.failovers,
            "seconds": round(time.monotonic() - self.began_at, 6),
            "first_token_seconds": first and round(first - self.began_at, 6),
            "trace_id": self.traceparent[3:35] or None,
        }


class Desk:
    def __init__(self, keys: Keys, metrics: FrontMetrics, traces: Traces | None) -> None:
        self.keys = keys
        self._metrics = metrics
        self._traces = traces

    @contextmanager
    def ticket(
        self, method: str, headers: Mapping[str, Any], as_admin: bool = False
    ) -> Iterator[Ticket]:
        """Raises CallError if the caller's key is not good for it."""
        ticket, span = Ticket(method), None
        if self._traces:
            span, ticket.traceparent = self._traces.begin(method, headers.get("traceparent", ""))
        self._metrics.in_flight.inc()
        try:
            ticket.tenant = self.keys.tenant(headers.get("authorization"), as_admin=as_admin)
            yield ticket
        except BaseException as error:
            ticket.outcome = _outcome_of(error)
            raise
        finally:
            self._count(ticket)
            if usage_log.isEnabledFor(logging.INFO):
                usage_log.info("usage", extra={"fields": ticket.usage()})
            if self._traces and span:
                self._traces.end(span, ticket.usage(), failed=ticket.outcome != "OK")

    def _count(self, ticket: Ticket) -> None:
        metrics, model = self._metrics, ticket.model
        metrics.in_flight.dec()
        metrics.requests.labels(model, ticket.method, ticket.outcome).inc()
        if ticket.prompt_tokens:
            metrics.prompt_tokens.labels(model).inc(ticket.prompt_tokens)
            metrics.cached_tokens.labels(model).inc(ticket.cached_tokens)
            metrics.completion_tokens.labels(model).inc(ticket.completion_tokens)
        if model:
            metrics.failovers.labels(model).inc(ticket.failovers)
        if ticket.first_token_at is not None:
            metrics.first_token.labels(model).observe(ticket.first_token_at - ticket.began_at)
        if ticket.per_token_seconds is not None:
            metrics.per_token.labels(model).observe(ticket.per_token_seconds)


def _outcome_of(error: BaseException) -> str:
    if isinstance(error, CallError):
        return error.code.name
    return (
        "CANCELLED" if isinstance(error, asyncio.CancelledError | ConnectionError) else "INTERNAL"
    )
