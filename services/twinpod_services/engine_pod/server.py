"""The process that speaks gRPC for an engine. It listens while the model is still loading."""

import asyncio
import os
import threading
from multiprocessing.connection import Connection
from typing import NoReturn

from twinpod.v1.engine_pb2_grpc import add_EngineServiceServicer_to_server
from twinpod_services.engine_pod.briefing import Briefing, read_briefing
from twinpod_services.engine_pod.loop import Started
from twinpod_services.engine_pod.service import SERVICE_NAME, EngineService
from twinpod_services.engine_pod.switchboard import Switchboard
from twinpod_services.grpc_server import OVERALL, PodServer
from twinpod_services.link_format import Welcome
from twinpod_services.model_source import ModelSource
from twinpod_services.ports import Port
from twinpod_services.processes import Announce, run_until_stopped


def run_server(
    source: ModelSource,
    allows_adapter_changes: bool,
    pipe: Connection,
    port: Port,
    announce: Announce,
) -> None:
    run_until_stopped(_serve(source, allows_adapter_changes, pipe, port, announce))


async def _serve(
    source: ModelSource,
    allows_adapter_changes: bool,
    pipe: Connection,
    port: Port,
    announce: Announce,
) -> None:
    bundle, switchboard = source.read_bundle(), Switchboard(allows_adapter_changes)
    service = EngineService(bundle, switchboard)
    server = PodServer(port, [SERVICE_NAME])
    add_EngineServiceServicer_to_server(service, server.server)
    await server.start()
    try:
        briefing = await asyncio.to_thread(read_briefing, bundle)
        # A full pipe holds up its writer until the engine reads, so that is a thread of its own.
        threading.Thread(target=_send, args=(briefing, switchboard, pipe), daemon=True).start()
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(pipe, readable.set)
        os.set_blocking(pipe.fileno(), True)  # uvloop has just cleared it; messages go whole.
        await readable.wait()
        started: Started = pipe.recv()
        switchboard.load, switchboard.adapters = started.load, started.adapters
        loop.add_reader(pipe, lambda: switchboard.deliver(pipe.recv()))

        welcome = Welcome(
            model=source.name,
            bundle_digests=bundle.digests,
            checkpoint_digest=started.checkpoint_digest,
            capabilities=started.capabilities,
            adapters=started.adapters,
        )
        service.welcome.set_result(welcome)
        await server.report_serving([SERVICE_NAME, OVERALL])
        announce()
        await asyncio.Future()
    finally:
        await server.stop()


def _send(briefing: Briefing, switchboard: Switchboard, pipe: Connection) -> NoReturn:
    pipe.send(briefing)
    while True:
        pipe.send(switchboard.inbox.get())
