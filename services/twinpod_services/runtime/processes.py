"""Runs a command's jobs as supervised child processes. If one ends, the others are stopped."""

import asyncio
import gc
import math
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NoReturn, TypeVar

import uvloop

from twinpod_services.errors import FATAL_ERRORS, FatalError
from twinpod_services.runtime.pod_options import PodOptions
from twinpod_services.runtime.ports import Port
from twinpod_services.runtime.telemetry.logs import start_logging
from twinpod_services.runtime.watchdog import TICK_SECONDS, watch_event_loop

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_STOP_SECONDS = 10
# Kills a child that is still importing, when it ignores SIGINT. Afterwards it ignores this signal.
# SIGTERM would start a drain, so the pod of a crashed engine would report that it was draining.
_KILL_WHILE_IMPORTING = signal.SIGUSR1

# What a child sends to its parent, other than the line that says why it failed.
_READY, _HEARTBEAT = 1, 2

ReadyCallback = Callable[[], None]
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Job:
    """One process's work. `run` serves until it is signalled, and calls back once when ready."""

    name: str
    run: Callable[[ReadyCallback], None]
    ports: Sequence[Port] = ()  # those that it listens on
    drains: bool = True  # If not, it ignores SIGTERM and keeps running while the others drain.
    environment: Mapping[str, str] = field(default_factory=dict)  # set in its process


def prepare_process(pod: PodOptions) -> None:
    """Log to standard error, and let a stop signal unwind the main thread."""
    start_logging(pod)
    allow_many_sockets()
    for number in STOP_SIGNALS:
        signal.signal(number, _unwind)


def stop_with_parent(parent_pid: int) -> None:
    """Have this process interrupted once that one is no longer its parent, however it ended."""

    def watch() -> NoReturn:
        while os.getppid() == parent_pid:
            time.sleep(TICK_SECONDS)
        while True:  # The signal is ignored while a child starts. A second one kills.
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            time.sleep(_STOP_SECONDS)

    threading.Thread(target=watch, name="parent watcher", daemon=True).start()


def call_in_child(function: Callable[[], T]) -> T:
    """For a function that imports torch, which this process would hold for as long as it serves."""
    context, ignoring = multiprocessing.get_context("spawn"), (signal.SIGINT, signal.SIG_IGN)
    with ProcessPoolExecutor(1, context, signal.signal, ignoring) as child:
        return child.submit(function).result()


def allow_many_sockets() -> None:
    """Raise the limit on open files, since each HTTP stream takes one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))


def run_jobs(
    jobs: Sequence[Job], on_ready: ReadyCallback, pod: PodOptions, drain_delay: float = 0
) -> None:
    """Call `on_ready` when all jobs are ready. If one ends, stop the others and raise FatalError.

    On SIGTERM the jobs drain in order, those of one name together. On SIGINT they stop at once.
    """
    if len(jobs) == 1:
        jobs[0].run(on_ready)
        return
    children: list[_Child] = []
    try:
        children.extend(_Child(job, pod) for job in jobs)
        for port in (port for job in jobs for port in job.ports):
            port.release()
        _watch(children, on_ready)
    except _Terminated:
        limit = math.inf if pod.drain_timeout is None else drain_delay + pod.drain_timeout
        draining = (child for child in children if child.job.drains)
        for _, group in groupby(draining, lambda child: child.job.name):
            _drain(list(group), children, limit + _STOP_SECONDS)
        raise
    finally:
        for child in children:
            child.stop()


def run_until_stopped(
    serve: Callable[[asyncio.Event], Coroutine[None, None, None]], pod: PodOptions
) -> None:
    """Run a server's event loop. SIGTERM sets the event that it is given, and SIGINT cancels it."""

    async def run() -> None:
        watch_event_loop(pod.freeze_timeout)
        drain = asyncio.Event()
        task = asyncio.create_task(serve(drain))
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, task.cancel)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, drain.set)
        with suppress(asyncio.CancelledError):
            await task

    # A burst of calls makes many short-lived objects, which the default threshold scans often.
    gc.set_threshold(20_000)
    # After each system call the loop must take the GIL back from the threads that run long
    # jobs. At the default interval of 5 ms, those waits add up to half a second in one stream.
    sys.setswitchinterval(0.001)
    uvloop.run(run())


async def run_until_one_ends(*coroutines: Coroutine[None, None, object]) -> None:
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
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


class _Child:
    def __init__(self, job: Job, pod: PodOptions) -> None:
        self.job = job
        self.is_ready = False
        self.exit_reason: str | None = None  # why it has ended, once it has
        self._freeze_timeout = pod.freeze_timeout
        self._silent_seconds = 0.0
        context = multiprocessing.get_context("spawn")  # Neither gRPC nor CUDA survives a fork.
        self.pipe, theirs = context.Pipe(duplex=False)
        self._process = context.Process(target=_run_child, args=(job, pod, theirs), name=job.name)
        # The child inherits this, so a Ctrl-C during its imports prints no traceback.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        self._process.start()
        signal.signal(signal.SIGINT, handler)
        theirs.close()

    def receive(self) -> None:
        self._silent_seconds = 0
        try:
            message = self.pipe.recv()
        except EOFError:
            message = _describe_exit(self._process)
        self.is_ready |= message == _READY
        self.exit_reason = message if isinstance(message, str) else None

    def note_silence(self, seconds: float) -> None:
        """Kill a server whose heartbeats have stopped, or its connections would hang."""
        self._silent_seconds += seconds
        if self.job.ports and self.is_ready and self._silent_seconds >= self._freeze_timeout:
            self._process.kill()
            self.exit_reason = (
                f"the {self.job.name} has been frozen for {self._freeze_timeout:g} seconds"
            )

    def signal(self, number: int) -> None:
        if self._process.pid and self._process.is_alive():
            os.kill(self._process.pid, number)

    def stop(self) -> None:
        self.signal(_KILL_WHILE_IMPORTING)
        self.signal(signal.SIGINT)
        self._process.join(_STOP_SECONDS)
        self._process.kill()


def _poll(children: Collection[_Child]) -> Iterator[None]:
    """Yield whenever a child may have changed. A pause of this process counts as one tick."""
    while True:
        began, living = time.monotonic(), [child for child in children if child.exit_reason is None]
        readable = wait([child.pipe for child in living], TICK_SECONDS)
        for child in living:
            if child.pipe in readable:
                child.receive()
            else:
                child.note_silence(min(time.monotonic() - began, TICK_SECONDS))
        yield


def _watch(children: Sequence[_Child], on_ready: ReadyCallback) -> None:
    is_ready = False
    for _ in _poll(children):
        if reason := next((child.exit_reason for child in children if child.exit_reason), None):
            raise FatalError(reason)
        if not is_ready and all(child.is_ready for child in children):
            is_ready = True
            on_ready()


def _drain(group: Sequence[_Child], children: Sequence[_Child], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for child in group:
        child.signal(signal.SIGTERM)
    for _ in _poll(children):
        if all(child.exit_reason for child in group) or time.monotonic() > deadline:
            return


def _describe_exit(process: BaseProcess) -> str:
    process.join(_STOP_SECONDS)
    status = process.exitcode or 0
    if status >= 0:
        return f"the {process.name} exited with status {status}"
    hint = ", as happens when memory runs out" if status == -signal.SIGKILL else ""
    return f"the {process.name} was killed by {signal.Signals(-status).name}{hint}"


def _run_child(job: Job, pod: PodOptions, pipe: Connection) -> None:
    def ignore_signals() -> None:
        signal.signal(_KILL_WHILE_IMPORTING, signal.SIG_IGN)
        if not job.drains:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def on_ready() -> None:
        # Triton's compiler leaves handlers on these. While the main thread has one pending, the
        # SIGINT behind it goes to another thread, and a main thread that waits is never woken.
        ignore_signals()
        pipe.send(_READY)

    os.environ.update(job.environment)
    prepare_process(pod)
    ignore_signals()
    threading.Thread(target=_send_heartbeats, args=(pipe,), name="heartbeat", daemon=True).start()
    try:
        job.run(on_ready)
    except FATAL_ERRORS as error:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent's SIGINT must not cut the exit.
        pipe.send(str(error))
        sys.exit(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Nor that of a rank whose leader has drained.


def _send_heartbeats(pipe: Connection) -> NoReturn:
    """Send heartbeats, and exit when the parent is gone: a killed parent stops no child."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    with suppress(OSError):
        while not wait([parent.sentinel], TICK_SECONDS):
            pipe.send(_HEARTBEAT)
    os._exit(1)
