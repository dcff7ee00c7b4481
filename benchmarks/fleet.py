"""What a tokenizer pod can take, in front of an engine that has no model. It needs no GPU."""

import argparse
import asyncio
import json
import multiprocessing
import random
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import grpc
import psutil
import uvloop

from benchmarks.server import TWINPOD
from benchmarks.shapes import model_folder
from tests.services.pods import Pod, start, start_scripted_engine
from twinpod import AsyncClient

_CONNECTIONS = 64  # The kernel deals them to workers by hash, and fewer would fall unevenly.
_CHAT = [{"role": "user", "content": "The river bends twice before it reaches the mill. " * 50}]
_QUEUE_LIMIT = 100
_STREAMS = 256  # for each worker, so that the engine always offers more than the workers can take
_TOKENIZING_SECONDS = 5


@contextmanager
def fleet(folder: Path, workers: int, **script: float) -> Iterator[tuple[Pod, Pod]]:
    with (
        start_scripted_engine(folder, **script) as engine,
        start("tokenizer", f"--engine={engine.address}", f"--workers={workers}") as pod,
    ):
        pod.client.tokenize("warm")
        yield pod, engine


def scaling(folder: Path, workers: int, clients: int) -> None:
    with fleet(folder, workers, step_seconds=0.005) as (pod, engine):
        loads = {
            "Tokenize calls": partial(_tokenize, pod.address, clients),
            "tokens over gRPC": partial(_stream, pod.address, _STREAMS * workers, clients),
            "tokens over HTTP": partial(_stream, pod.url, _STREAMS * workers, clients),
        }
        for label, load in loads.items():
            ours, engines = _core_seconds(pod), _core_seconds(engine)
            count, seconds = load()
            ours, engines = _core_seconds(pod) - ours, _core_seconds(engine) - engines
            print(
                f"{workers} workers, {label}: {count / seconds:,.0f} a second, "
                f"{count / ours:,.0f} a core-second; the engine took {engines / seconds:.2f} cores"
            )


async def overload(pod: Pod) -> None:
    async def call(client: AsyncClient) -> tuple[bool, float]:
        began = time.perf_counter()
        try:
            stream = client.generate([1000], max_tokens=250, ignore_eos=True, cache_salt="slow")
            assert sum([len(part.token_ids) async for part in stream]) == 250
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise
            return False, time.perf_counter() - began
        return True, time.perf_counter() - began

    async with AsyncClient(pod.address, connections=16) as client:
        await client.wait_until_ready()
        results = await asyncio.gather(*(call(client) for _ in range(10 * _QUEUE_LIMIT)))
    refusals = [seconds for finished, seconds in results if not finished]
    print(
        f"{len(results)} calls at once, for a queue of {_QUEUE_LIMIT}: "
        f"{len(results) - len(refusals)} finished, and {len(refusals)} were refused, "
        f"in {median(refusals):.2f} s at the median and {max(refusals):.2f} s at most"
    )


async def memory(pod: Pod, engine: Pod) -> None:
    rng = random.Random(0)

    async def call_in_turn(client: AsyncClient, calls: Iterator[int]) -> None:
        for _ in calls:
            stream = client.generate(_CHAT, max_tokens=16, ignore_eos=True)
            if rng.random() < 0.5:
                await asyncio.sleep(rng.uniform(0, 0.1))
                stream.cancel()
            else:
                async for _ in stream:
                    pass

    async with AsyncClient(pod.address, connections=16) as client:
        for done in range(4_000, 20_001, 4_000):
            calls = iter(range(4_000))
            await asyncio.gather(*(call_in_turn(client, calls) for _ in range(64)))
            sizes = [_total(each, lambda p: p.memory_info().rss) / 2**20 for each in (pod, engine)]
            print(f"After {done:,} calls: tokenizer {sizes[0]:.0f} MiB, engine {sizes[1]:.0f} MiB")


def _tokenize(address: str, processes: int) -> tuple[float, float]:
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        share = partial(_tokenize_for, _TOKENIZING_SECONDS, _CONNECTIONS // processes)
        return sum(pool.map(share, [address] * processes)), _TOKENIZING_SECONDS


def _tokenize_for(seconds: float, connections: int, address: str) -> int:
    async def call_until(client: AsyncClient, end: float) -> int:
        count = 0
        while time.monotonic() < end:
            await client.tokenize(_CHAT)
            count += 1
        return count

    async def run() -> int:
        async with AsyncClient(address, connections=connections) as client:
            end = time.monotonic() + seconds
            return sum(await asyncio.gather(*(call_until(client, end) for _ in range(connections))))

    return uvloop.run(run())


def _stream(address: str, streams: int, processes: int) -> tuple[float, float]:
    flags = [f"--concurrency={streams}", f"--requests={2 * streams}"]
    flags += ["--prompt-words=500", "--reply-tokens=256"]
    flags += [f"--processes={processes}", f"--connections={_CONNECTIONS // processes}", "--json"]
    figures = json.loads(subprocess.check_output([*TWINPOD, "bench", address, *flags]))
    return figures["reply_tokens"], figures["seconds"]


def _core_seconds(pod: Pod) -> float:
    return _total(pod, lambda process: sum(process.cpu_times()[:2]))


def _total(pod: Pod, measure: Callable[[psutil.Process], float]) -> float:
    parent = psutil.Process(pod.process.pid)
    return sum(map(measure, [parent, *parent.children(recursive=True)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--clients", type=int, default=8, help="processes that make the load")
    arguments = parser.parse_args()
    with model_folder("0.7b") as folder:
        for workers in arguments.workers:
            scaling(Path(folder), workers, arguments.clients)
        with fleet(Path(folder), 1, most_requests=_QUEUE_LIMIT) as (pod, _):
            uvloop.run(overload(pod))
        with fleet(Path(folder), 1) as (pod, engine):
            uvloop.run(memory(pod, engine))


if __name__ == "__main__":
    main()
