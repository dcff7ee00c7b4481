"""The HTTP server of one tokenizer worker. It shares the worker's event loop and its links."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from importlib.resources import files

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic_core import to_json

from twinpod.transport import MAX_MESSAGE_BYTES
from twinpod_services.errors import CallError, Code, FatalError
from twinpod_services.gateway import unary
from twinpod_services.gateway.envelope import Events, Json
from twinpod_services.gateway.reading import read_body
from twinpod_services.gateway.routes import ROUTES, Route, openapi
from twinpod_services.ports import Port
from twinpod_services.tokenizer_pod.catalog import Catalog
from twinpod_services.tokenizer_pod.offloading import run_sized

_STATUSES = {
    Code.INVALID_ARGUMENT: (400, "invalid_request_error", None),
    Code.NOT_FOUND: (404, "invalid_request_error", "model_not_found"),
    Code.PERMISSION_DENIED: (403, "permission_error", None),
    Code.RESOURCE_EXHAUSTED: (429, "rate_limit_error", "queue_full"),
    Code.UNAVAILABLE: (503, "server_error", "unavailable"),
}
_EVENT_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
_LONGEST_MESSAGE = 1000  # An error can quote its request.
_PENDING_CONNECTIONS = 4096


@asynccontextmanager
async def serving_http(
    catalog: Catalog, port: Port, is_ready: Callable[[], bool]
) -> AsyncIterator[None]:
    runner = web.AppRunner(
        _application(catalog, is_ready),
        handler_cancellation=True,  # so that a client that hangs up stops its work
        access_log=None,
        shutdown_timeout=0.01,
    )
    await runner.setup()
    try:
        port.release()
        site = web.TCPSite(
            runner, port.host, port.number, reuse_port=port.shared, backlog=_PENDING_CONNECTIONS
        )
        try:
            await site.start()
        except OSError as error:
            raise FatalError(f"cannot listen on {port.address}") from error
        yield
    finally:
        await runner.cleanup()


def _application(catalog: Catalog, is_ready: Callable[[], bool]) -> web.Application:
    async def health(request: web.Request) -> web.Response:
        ready = is_ready()
        return _json({"status": "SERVING" if ready else "NOT_SERVING"}, 200 if ready else 503)

    async def models(request: web.Request) -> web.Response:
        return _json({"object": "list", "data": list(map(unary.describe, catalog.listing("")))})

    async def model(request: web.Request) -> web.Response:
        return _json(unary.describe(catalog.find(request.match_info["name"])))

    application = web.Application(client_max_size=MAX_MESSAGE_BYTES, middlewares=[_errors_as_json])
    for path, route in ROUTES.items():
        application.router.add_post(path, partial(_answer, catalog, route))
    application.router.add_get("/v1/models", models)
    application.router.add_get("/v1/models/{name:.+}", model)
    application.router.add_get("/health", health)
    application.router.add_get("/openapi.json", _description)
    application.router.add_get("/docs", _page)
    return application


async def _answer(catalog: Catalog, route: Route, request: web.Request) -> web.StreamResponse:
    if (size := request.content_length or 0) > MAX_MESSAGE_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_MESSAGE_BYTES, size)
    data = await request.read()
    body = await run_sized(len(data) // 16, lambda: read_body(route.body, data))
    name = partial(route.parameter, body=body)
    try:
        answer = await route.answer(catalog.find(body.model), body)
        return _json(answer) if isinstance(answer, dict) else await _stream(request, name, answer)
    except CallError as error:
        return _json(*_failure(error, name(error.field)))


async def _stream(
    request: web.Request, name: Callable[[str], str], events: Events
) -> web.StreamResponse:
    """The headers wait for the first event, so that a refusal can still have its status."""
    response = web.StreamResponse(headers=_EVENT_HEADERS)
    async with aclosing(events):
        first = await anext(events)
        with suppress(ConnectionError):
            await response.prepare(request)
            await response.write(_event(first))
            try:
                async for event in events:
                    await response.write(_event(event))
            except CallError as error:
                await response.write(_event(_failure(error, name(error.field))[0]))
            await response.write_eof(b"data: [DONE]\n\n")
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
