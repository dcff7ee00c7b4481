"""Starts one worker of a tokenizer pod, and runs it until it is signalled."""

import asyncio
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import NoReturn

from twinpod_services.grpc_server import OVERALL, PodServer
from twinpod_services.model_source import ModelSource
from twinpod_services.ports import Port
from twinpod_services.processes import Announce, run_until_stopped
from twinpod_services.tokenizer_pod.catalog import Catalog
from twinpod_services.tokenizer_pod.grpc_services import SERVICES, PublicServices
from twinpod_services.tokenizer_pod.served_model import Ability


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerOptions:
    # None learns the model from the engines, under `served_name` if that is given.
    source: ModelSource | None
    served_name: str | None = None
    engines: Sequence[str]


def run_worker(options: WorkerOptions, port: Port, announce: Announce) -> None:
    run_until_stopped(_serve(options, port, announce))


async def _serve(options: WorkerOptions, port: Port, announce: Announce) -> None:
    catalog = Catalog(options.source, options.served_name)
    server = PodServer(port, SERVICES)
    PublicServices(catalog).add_to(server.server)
    await server.start()
    try:
        await catalog.load_given_model()
        # Any engine embeds, so that ability stands for a working link.
        needed = Ability.EMBED if options.engines else Ability.TOKENIZE
        await _run_until_one_ends(
            _report_health(catalog, server, needed, announce),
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
    catalog: Catalog, server: PodServer, needed: Ability, announce: Announce
) -> NoReturn:
    needs = {**SERVICES, OVERALL: needed}
    announced = False
    while True:
        await catalog.changed.wait()
        catalog.changed.clear()
        abilities = catalog.model.abilities if catalog.model else []
        await server.report_serving([name for name in needs if needs[name] in abilities])
        if needed in abilities and not announced:
            announced = True
            announce()
