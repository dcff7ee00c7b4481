"""An engine pod is two processes, so that gRPC never takes the interpreter lock from a step."""

import multiprocessing
from collections.abc import Callable
from functools import partial
from pathlib import Path

from twinpod_engine.options import EngineOptions
from twinpod_services.engine_pod.briefing import Briefing
from twinpod_services.engine_pod.loop import Engine, Start, run_loop
from twinpod_services.engine_pod.server import ServerOptions, run_server
from twinpod_services.processes import Job


def engine_pod_jobs(start: Start, options: ServerOptions) -> list[Job]:
    """The parent keeps both ends open. So neither job sees the other die: the parent stops it."""
    server_end, loop_end = multiprocessing.Pipe()
    ports = [port for port in (options.port, options.metrics_port) if port]
    return [
        Job("engine pod's server", partial(run_server, options, server_end), ports),
        Job("engine", partial(run_loop, start, loop_end), drains=False),
    ]


def load_engine(folder: Path, options: EngineOptions, wait: Callable[[], Briefing]) -> Engine:
    from twinpod_engine.startup import start_engine  # Only the loop's process pays for torch.

    briefing = wait()
    engine = start_engine(folder, options, intake=briefing.images)
    engine.learn_vocabulary(briefing.vocabulary)
    return engine
