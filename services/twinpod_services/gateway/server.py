"""OpenAI's API, as an application for a tokenizer worker's HTTP server."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from importlib.resources import files
from weakref import WeakKeyDictionary

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic_core import to_json

from twinpod.transport import MAX_MESSAGE_BYTES
from twinpod_services.errors import CallError, Code
from twinpod_services.gateway import unary
from twinpod_services.gateway.envelope import Events, Json
from twinpod_services.gateway.reading import read_body
from twinpod_services.gateway.routes import ROUTES, Route, openapi
from twinpod_services.telemetry.metrics import serve_metrics
from twinpod_services.tokenizer_pod.catalog import Catalog
from twinpod_services.tokenizer_pod.offloading import run_sized
from twinpod_services.tokenizer_pod.tickets import Desk

_STATUSES = {
    Code.INVALID_ARGUMENT: (400, "invalid_request_error", None),
    Code.NOT_FOUND: (404, "invalid_request_error", "model_not_found"),
    Code.PERMISSION_DENIED: (403, "permission_error", None),
    Code.RESOURCE_EXHAUSTED: (429, "rate_limit_error", "queue_full"),
    Code.ABORTED: (500, "server_error", "aborted"),
    Code.UNAUTHENTICATED: (401, "invalid_request_error", "invalid_api_key"),
    Code.UNAVAILABLE: (503, "server_error", "unavailable"),
}
_EVENT_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
_LONGEST_MESSAGE = 1000  # An error can quote its request.


def gateway(
    catalog: Catalog, desk: Desk, is_ready: Callable[[], bool], connection_seconds: float
) -> web.Application:
    async def health(request: web.Request) -> web.Response:
        ready = is_ready()
        return _json({"status": "SERVING" if ready else "NOT_SERVING"}, 200 if ready else 503)

    async def models(request: web.Request) -> web.Response:
        return _json({"object": "list", "data": list(map(unary.describe, catalog.listing("")))})

    async def model(request: web.Request) -> web.Response:
        return _json(unary.describe(catalog.find(request.match_info["name"])))

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        """A ticket checks the key of a route with a body. A probe needs none."""
        key = request.headers.get("authorization")
        is_probe = request.path == "/health" and key is None
        if not is_probe and not (request.path in ROUTES and request.method == "POST"):
            desk.keys.tenant(key)
        return await handler(request)

    first_seen: WeakKeyDictionary[object, float] = WeakKeyDictionary()  # by a connection's task

    async def retire_connection(request: web.Request, response: web.StreamResponse) -> None:
        """Its client's next one may reach a pod that is newer, or is not draining."""
        now = time.monotonic()
        age = now - first_seen.setdefault(request.task, now)
        if 0 < connection_seconds < age or not is_ready():
            response.force_close()
            response.headers["Connection"] = "close"

    application = web.Application(
        client_max_size=MAX_MESSAGE_BYTES, middlewares=[_errors_as_json, guard]
    )
    application.on_response_prepare.append(retire_connection)
    for path, route in ROUTES.items():
        application.router.add_post(path, partial(_serve, catalog, desk, route))
    application.router.add_get("/v1/models", models)
    application.router.add_get("/v1/models/{name:.+}", model)
    application.router.add_get("/health", health)
    application.router.add_get("/metrics", serve_metrics)
    application.router.add_get("/openapi.json", _description)
    application.router.add_get("/docs", _page)
    return application


async def _serve(
    catalog: Catalog, desk: Desk, route: Route, request: web.Request
) -> web.StreamResponse:
    with desk.ticket(request.path, request.headers, route.as_admin) as ticket:
        try:
            if (size := request.content_length or 0) > MAX_MESSAGE_BYTES:
                raise web.HTTPRequestEntityTooLarge(MAX_MESSAGE_BYTES, size)
            data = await request.read()
        except web.HTTPRequestEntityTooLarge as error:
            ticket.outcome = Code.RESOURCE_EXHAUSTED.name
            return _json(_error(str(error.text), "invalid_request_error"), error.status)
        body = await run_sized(len(data) // 16, lambda: read_body(route.body, data))

        def fail(error: CallError) -> tuple[Json, int]:
            ticket.outcome = error.code.name
            return _failure(error, route.parameter(error.field, body))

        headers = {"X-Request-Id": ticket.id}
        try:
            model = catalog.find(body.model)
            ticket.model = model.name
            answer = await route.answer(model, body, ticket)
            if not isinstance(answer, dict):
                return await _stream(
                    request, web.StreamResponse(headers=headers | _EVENT_HEADERS), answer, fail
                )
            response = _json(answer)
        except CallError as error:
            response = _json(*fail(error))
        response.headers.update(headers)
        return response


async def _stream(
    request: web.Request,
    response: web.StreamResponse,
    events: Events,
    fail: Callable[[CallError], tuple[Json, int]],
) -> web.StreamResponse:
    """The headers wait for the first event, so that a refusal can still have its status."""
    async with aclosing(events):
        first = await anext(events)
        try:
            await response.prepare(request)
            await response.write(_event(first))
            try:
                async for event in events:
                    await response.write(_event(event))
            except CallError as error:
                await response.write(_event(fail(error)[0]))
            await response.write_eof(b"data: [DONE]\n\n")
        except ConnectionError:
            raise asyncio.CancelledError from None  # as aiohttp is about to
    return response


async def _description(request: web.Request) -> web.Response:
    return _json(openapi())


async def _page(request: web.Request) -> web.Response:
    page = files("twinpod_services.gateway").joinpath("docs.html").read_bytes()
    return web.Response(body=page, content_type="text/html")


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except CallError as error:
        return _json(*_failure(error, error.field))
    except web.HTTPClientError as error:
        return _json(_error(error.text or error.reason, "invalid_request_error"), error.status)


def _failure(error: CallError, parameter: str) -> tuple[Json, int]:
    status, kind, code = _STATUSES[error.code]
    parameter = parameter[: _LONGEST_MESSAGE // 4]
    message = f"{parameter}: {error.reason}" if parameter else error.reason
    return _error(message, kind, parameter or None, code), status


def _error(message: str, kind: str, parameter: str | None = None, code: str | None = None) -> Json:
    message = message[:_LONGEST_MESSAGE].encode(errors="replace").decode()
    return {"error": {"message": message, "type": kind, "param": parameter, "code": code}}


def _json(value: Json, status: int = 200) -> web.Response:
    body = to_json(value, inf_nan_mode="null")
    return web.Response(body=body, status=status, content_type="application/json")


def _event(value: Json) -> bytes:
    # In ASCII, because some clients end a line at U+2028 too.
    return b"data: %b\n\n" % to_json(value, ensure_ascii=True)
