"""Runs pods, here or in child processes that live and die together."""

import asyncio
import gc
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NoReturn

import uvloop

from twinpod_services.errors import FATAL_ERRORS, FatalError
from twinpod_services.ports import Port

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_STOP_SECONDS = 10

Announce = Callable[[], None]


@dataclass(frozen=True, slots=True)
class Job:
    """`run` serves until it is signalled, and announces once that it is ready."""

    name: str
    run: Callable[[Announce], None]
    ports: Sequence[Port] = ()  # those that it listens on


def prepare_process() -> None:
    """Log to standard error, and let a stop signal unwind the main thread."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    for package in ("twinpod_services", "twinpod_engine"):
        logging.getLogger(package).setLevel(logging.INFO)
    for number in STOP_SIGNALS:
        signal.signal(number, _exit_cleanly)


def run_jobs(jobs: Sequence[Job], announce: Announce) -> None:
    """Announce when all are ready. If one ends, stop the others in order and raise FatalError."""
    if len(jobs) == 1:
        jobs[0].run(announce)
        return

    children: dict[Connection, BaseProcess] = {}
    try:
        for job in jobs:
            pipe, process = _spawn(job)
            children[pipe] = process
        for job in jobs:
            for port in job.ports:
                port.release()
        _watch(children, announce)
    finally:
        for process in children.values():
            process.terminate()
            process.join(_STOP_SECONDS)
            process.kill()


def run_until_stopped(serving: Coroutine[None, None, None]) -> None:
    """Run a server's event loop. A stop signal cancels `serving`."""

    async def serve() -> None:
        task = asyncio.create_task(serving)
        for number in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    # A burst of calls makes many objects that die young. At the default, it is walked repeatedly.
    gc.set_threshold(20_000)
    uvloop.run(serve())


def _exit_cleanly(*_: object) -> NoReturn:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)  # A second signal does not wait for the unwinding.
    sys.exit(0)


def _spawn(job: Job) -> tuple[Connection, BaseProcess]:
    context = multiprocessing.get_context("spawn")  # Neither gRPC nor CUDA survives a fork.
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_run_child, args=(job, theirs), name=job.name)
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


def _run_child(job: Job, pipe: Connection) -> None:
    prepare_process()
    threading.Thread(target=_follow_parent, name="follow-parent", daemon=True).start()
    try:
        job.run(lambda: pipe.send(None))
    except FATAL_ERRORS as error:
        pipe.send(str(error))
        sys.exit(1)


def _follow_parent() -> NoReturn:
    """A parent that is killed outright cannot stop its children."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
