"""Runs pods, here or in child processes that live and die together."""

import asyncio
import gc
import multiprocessing
import os
import resource
import signal
import sys
import threading
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from tempfile import TemporaryDirectory
from typing import NoReturn

import uvloop

from twinpod_services.errors import FATAL_ERRORS, FatalError
from twinpod_services.pod_options import LogFormat, PodOptions
from twinpod_services.ports import Port
from twinpod_services.telemetry.logs import start_logging

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_STOP_SECONDS = 10
# A child ignores SIGINT while it imports, and this afterwards. SIGTERM would not do: an engine
# that had crashed would say that it was draining.
_END_IMPORTS = signal.SIGUSR1

Announce = Callable[[], None]


@dataclass(frozen=True, slots=True)
class Job:
    """`run` serves until it is signalled, and announces once that it is ready."""

    name: str
    run: Callable[[Announce], None]
    ports: Sequence[Port] = ()  # those that it listens on
    drains: bool = True  # or else it goes on through SIGTERM, for the sake of those that do


def prepare_process(log_format: LogFormat) -> None:
    """Log to standard error, and let a stop signal unwind the main thread."""
    start_logging(log_format)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # Each HTTP stream takes a socket.
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))
    for number in STOP_SIGNALS:
        signal.signal(number, _unwind)


def run_jobs(
    jobs: Sequence[Job], announce: Announce, pod: PodOptions, drain_delay: float = 0
) -> None:
    """Announce when all are ready. If one ends, stop the others and raise FatalError.

    On SIGTERM the jobs drain in order, those of one name together. On SIGINT they stop at once.
    """
    with TemporaryDirectory(prefix="twinpod-metrics-") as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        if len(jobs) == 1:
            jobs[0].run(announce)
            return
        children: dict[Connection, BaseProcess] = {}
        try:
            for job in jobs:
                pipe, process = _spawn(job, pod.log_format)
                children[pipe] = process
            for port in (port for job in jobs for port in job.ports):
                port.release()
            _watch(children, announce)
        except _Terminated:
            draining = (p for job, p in zip(jobs, children.values(), strict=False) if job.drains)
            for _, group in groupby(draining, lambda process: process.name):
                _stop(list(group), [signal.SIGTERM], drain_delay + pod.drain_timeout)
            raise
        finally:
            for process in children.values():
                _stop([process], [_END_IMPORTS, signal.SIGINT], 0)


def run_until_stopped(serve: Callable[[asyncio.Event], Coroutine[None, None, None]]) -> None:
    """Run a server's event loop. SIGTERM sets the event that it is given, and SIGINT cancels it."""

    async def run() -> None:
        drain = asyncio.Event()
        task = asyncio.create_task(serve(drain))
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, task.cancel)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, drain.set)
        with suppress(asyncio.CancelledError):
            await task

    # A burst of calls makes many objects that die young. At the default, it is walked repeatedly.
    gc.set_threshold(20_000)
    uvloop.run(run())


async def run_until_one_ends(*duties: Coroutine[None, None, object]) -> None:
    tasks = [asyncio.create_task(duty) for duty in duties]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class _Terminated(SystemExit):
    pass


def _unwind(signal_number: int, _: object) -> NoReturn:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)  # A second signal does not wait for the unwinding.
    raise _Terminated(0) if signal_number == signal.SIGTERM else SystemExit(0)


def _stop(processes: Sequence[BaseProcess], signals: Sequence[int], seconds: float) -> None:
    for process in processes:
        for number in signals:
            if process.pid and process.is_alive():
                os.kill(process.pid, number)
    for process in processes:
        process.join(seconds + _STOP_SECONDS)
        process.kill()


def _spawn(job: Job, log_format: LogFormat) -> tuple[Connection, BaseProcess]:
    context = multiprocessing.get_context("spawn")  # Neither gRPC nor CUDA survives a fork.
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_run_child, args=(job, log_format, theirs), name=job.name)
    # Inherited, this spares the child a traceback from a Ctrl-C during its imports.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    process.start()
    signal.signal(signal.SIGINT, handler)
    theirs.close()
    return ours, process


def _watch(children: dict[Connection, BaseProcess], announce: Announce) -> NoReturn:
    """A child's pipe carries None when it is ready, or the line that says why it failed."""
    starting = set(children)
    while True:
        ready = wait(list(children))
        for pipe in filter(ready.__contains__, children):
            try:
                failure = pipe.recv()
            except EOFError:
                failure = _describe_end(children[pipe])
            if failure is not None:
                raise FatalError(failure)
            starting.remove(pipe)
            if not starting:
                announce()


def _describe_end(process: BaseProcess) -> str:
    process.join(_STOP_SECONDS)
    status = process.exitcode or 0
    if status >= 0:
        return f"the {process.name} exited with status {status}"
    hint = ", as happens when memory runs out" if status == -signal.SIGKILL else ""
    return f"the {process.name} was killed by {signal.Signals(-status).name}{hint}"


def _run_child(job: Job, log_format: LogFormat, pipe: Connection) -> None:
    def ignore_signals() -> None:
        signal.signal(_END_IMPORTS, signal.SIG_IGN)
        if not job.drains:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def announce() -> None:
        # Triton's compiler leaves handlers on these. While the main thread has one pending, the
        # SIGINT behind it goes to another thread, and a main thread that waits is never woken.
        ignore_signals()
        pipe.send(None)

    prepare_process(log_format)
    ignore_signals()
    threading.Thread(target=_follow_parent, name="follow-parent", daemon=True).start()
    try:
        job.run(announce)
    except FATAL_ERRORS as error:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent's answer must not cut the exit.
        pipe.send(str(error))
        sys.exit(1)


def _follow_parent() -> NoReturn:
    """A parent that is killed outright cannot stop its children."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
