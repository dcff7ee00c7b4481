"""Starts an engine pod, and runs it until a signal or an error unwinds the main thread."""

import asyncio
import gc
import threading
from collections.abc import Callable, Coroutine
from functools import partial
from typing import NoReturn

import uvloop

from twinpod.v1.engine_pb2_grpc import add_EngineServiceServicer_to_server
from twinpod_engine.options import EngineOptions
from twinpod_engine.report import Load
from twinpod_services.engine_pod.loop import Engine, run_loop
from twinpod_services.engine_pod.service import SERVICE_NAME, EngineService
from twinpod_services.engine_pod.switchboard import Switchboard
from twinpod_services.grpc_server import OVERALL, PodServer
from twinpod_services.link_format import Welcome
from twinpod_services.model_source import ModelSource
from twinpod_services.ports import Port
from twinpod_services.processes import Announce
from twinpod_tokenizers.bundle import Bundle


def run_engine_pod(
    source: ModelSource, options: EngineOptions, port: Port, announce: Announce
) -> NoReturn:
    def start() -> Engine:
        from twinpod_engine.startup import start_engine  # Only this process pays for torch.

        return start_engine(source.folder, options)

    serve_engine(start, source, port, announce)


def serve_engine(
    start: Callable[[], Engine], source: ModelSource, port: Port, announce: Announce
) -> NoReturn:
    """Listen first, so that health checks are answered while the model loads."""
    bundle = source.read_bundle()
    switchboard = Switchboard()
    with _GrpcThread(bundle, switchboard, port) as thread:
        engine = start()
        # A full collection would otherwise walk all of torch, with every request waiting.
        gc.collect()
        gc.freeze()
        welcome = Welcome(
            model=source.name,
            bundle_digests=bundle.digests,
            checkpoint_digest=engine.checkpoint_digest,
            capabilities=engine.capabilities,
        )
        thread.open(welcome, engine.load)
        announce()
        run_loop(
            engine,
            switchboard.inbox,
            partial(thread.loop.call_soon_threadsafe, switchboard.deliver),
        )


class _GrpcThread:
    """The server and its event loop, as the main thread sees them."""

    def __init__(self, bundle: Bundle, switchboard: Switchboard, port: Port) -> None:
        self.loop = uvloop.new_event_loop()
        self._bundle = bundle
        self._switchboard = switchboard
        self._port = port
        self._thread = threading.Thread(target=self.loop.run_forever, name="grpc", daemon=True)

    def __enter__(self) -> "_GrpcThread":
        self._thread.start()
        self._wait_for(self._start())
        return self

    def __exit__(self, *_: object) -> None:
        self._wait_for(self._server.stop())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()

    def open(self, welcome: Welcome, load: Load) -> None:
        self._wait_for(self._open(welcome, load))

    def _wait_for(self, work: Coroutine[None, None, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self.loop).result()

    async def _start(self) -> None:
        self._server = PodServer(self._port, [SERVICE_NAME])
        self._service = EngineService(self._bundle, self._switchboard)
        add_EngineServiceServicer_to_server(self._service, self._server.server)
        await self._server.start()

    async def _open(self, welcome: Welcome, load: Load) -> None:
        self._switchboard.load = load
        self._service.welcome.set_result(welcome)
        await self._server.report_serving([SERVICE_NAME, OVERALL])
