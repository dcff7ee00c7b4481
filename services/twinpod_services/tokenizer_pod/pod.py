"""Starts one worker of a tokenizer pod, and runs it until it is signalled."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import NoReturn

from twinpod_services.gateway.server import serving_http
from twinpod_services.grpc_server import OVERALL, PodServer
from twinpod_services.model_source import ModelSource
from twinpod_services.ports import Port
from twinpod_services.processes import Announce, run_until_stopped
from twinpod_services.tokenizer_pod.catalog import Catalog
from twinpod_services.tokenizer_pod.grpc_services import SERVICES, PublicServices
from twinpod_services.tokenizer_pod.image_access import ImageAccess
from twinpod_tokenizers.replies.options import ToolParserOptions


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerOptions:
    # None learns the model from the engines, under `served_name` if that is given.
    source: ModelSource | None
    served_name: str | None = None
    engines: Sequence[str]
    parsers: ToolParserOptions
    access: ImageAccess


def run_worker(options: WorkerOptions, port: Port, http_port: Port, announce: Announce) -> None:
    run_until_stopped(_serve(options, port, http_port, announce))


async def _serve(options: WorkerOptions, port: Port, http_port: Port, announce: Announce) -> None:
    catalog = Catalog(options.source, options.served_name, options.parsers, options.access)

    def is_ready() -> bool:
        return catalog.model is not None and bool(catalog.model.links or not options.engines)

    server = PodServer(port, SERVICES)
    PublicServices(catalog).add_to(server.server)
    await server.start()
    try:
        async with serving_http(catalog, http_port, is_ready):
            await catalog.load_given_model()
            await _run_until_one_ends(
                _report_health(catalog, server, is_ready, announce),
                *map(catalog.stay_linked, options.engines),
            )
    finally:
        await server.stop()


async def _run_until_one_ends(*duties: Coroutine[None, None, object]) -> None:
    tasks = [asyncio.create_task(duty) for duty in duties]
    try:
        await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _report_health(
    catalog: Catalog, server: PodServer, is_ready: Callable[[], bool], announce: Announce
) -> NoReturn:
    announced = False
    while True:
        await catalog.changed.wait()
        catalog.changed.clear()
        abilities, ready = catalog.model.abilities if catalog.model else [], is_ready()
        serving = [name for name, needs in SERVICES.items() if needs.intersection(abilities)]
        await server.report_serving([*serving, OVERALL] if ready else serving)
        if ready and not announced:
            announced = True
            announce()
