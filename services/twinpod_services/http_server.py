"""The HTTP server of either pod. It shares the event loop of the gRPC server."""

import asyncio
from contextlib import suppress

from aiohttp import web

from twinpod_services.errors import FatalError
from twinpod_services.pod_options import PodOptions
from twinpod_services.ports import Port
from twinpod_services.security.tls import server_context

_PENDING_CONNECTIONS = 4096


class HttpServer:
    def __init__(self, application: web.Application, port: Port, pod: PodOptions) -> None:
        self._port = port
        self._tls = server_context(pod)
        self._runner = web.AppRunner(
            application,
            handler_cancellation=True,  # so that a client that hangs up stops its work
            access_log=None,
            shutdown_timeout=pod.drain_timeout,
        )

    async def start(self) -> None:
        await self._runner.setup()
        port = self._port
        port.release()
        site = web.TCPSite(
            self._runner,
            port.host,
            port.number,
            ssl_context=self._tls,
            reuse_port=port.shared,
            backlog=_PENDING_CONNECTIONS,
        )
        try:
            await site.start()
        except OSError as error:
            raise FatalError(f"cannot listen on {port.address}") from error

    async def drain(self, seconds: float) -> None:
        """Take no more requests, and wait for those that have begun."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._runner.cleanup(), seconds)
