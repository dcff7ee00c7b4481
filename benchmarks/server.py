"""A `twinpod serve` with random weights, and a client that sends it many requests at once."""

import argparse
import asyncio
import os
import re
import subprocess
import sys
import time
from collections.abc import AsyncIterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any

import uvloop

from benchmarks.mixes import Request
from benchmarks.shapes import ENCODER, model_folder
from twinpod import AsyncClient
from twinpod.v1.generate_pb2 import GenerateResponse

TWINPOD = (sys.executable, "-m", "twinpod_services")
_FLAGS = ("--load-format=dummy", "--port=0", "--http-port=0", "--workers=4")
_CONNECTIONS = 16


class Server:
    """The connections stay open between runs, as a client's would."""

    def __init__(self, address: str, url: str, key: str | None, runner: asyncio.Runner) -> None:
        self.address, self.url, self.key = address, url, key
        self._runner = runner
        self._client = runner.run(self._connect())

    def generate(
        self, requests: Sequence[Request], *, models: Sequence[str] = ("",), **fields: Any
    ) -> list[int]:
        """Greedy, unless the fields say otherwise. The requests take the models in turn."""
        usual = {"sampling": {"temperature": 0}, "ignore_eos": True, "whole_choices": True}
        return self._runner.run(self._generate(requests, models, usual | fields))

    def close(self) -> None:
        self._runner.run(self._client.close())

    async def _connect(self) -> AsyncClient:
        client = AsyncClient(self.address, connections=_CONNECTIONS, api_key=self.key)
        await client.wait_until_ready()
        return client

    async def _generate(
        self, requests: Sequence[Request], models: Sequence[str], fields: dict[str, Any]
    ) -> list[int]:
        async def length_of(parts: AsyncIterable[GenerateResponse]) -> int:
            return sum([len(part.token_ids) async for part in parts])

        lengths = []
        for (prompt, length), model in zip(requests, cycle(models)):
            call = self._client.generate(prompt, model=model, max_tokens=length, **fields)
            lengths.append(asyncio.create_task(length_of(call)))
            await asyncio.sleep(0)  # It is sent while the next is built.
        return await asyncio.gather(*lengths)


@contextmanager
def serving(
    shape: str,
    flags: Sequence[str] = (),
    *,
    keys: Sequence[str] = (),
    kernel_cache: Path | None = None,
) -> Iterator[tuple[Server, dict[str, float]]]:
    """Also gives the figures of the start. Without a kernel cache, it compiles every kernel."""
    with model_folder(shape) as folder, TemporaryDirectory() as empty_cache:
        began = time.perf_counter()
        with subprocess.Popen(
            [*TWINPOD, "serve", folder, *_FLAGS, *flags, *(f"--api-key={key}" for key in keys)],
            env=os.environ | {"TRITON_CACHE_DIR": str(kernel_cache or empty_cache)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            assert process.stdout is not None
            echo = Thread(target=sys.stderr.writelines, args=(process.stdout,))
            logged = partial(_await_line, process.stdout, [])
            try:
                cache_tokens = "0" if shape == ENCODER else logged(r"KV cache holds ([\d,]+)")
                address, _, url = logged(r"ready at (\S+ and \S+)").split()
                start = {
                    "start_seconds": time.perf_counter() - began,
                    "cache_tokens": int(cache_tokens.replace(",", "")),
                }
                if _has_host_tier(flags):
                    logged(r"host tier holds (\S+)")  # Its memory comes in the background.
                echo.start()
                with (
                    asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
                    closing(Server(address, url, keys[0] if keys else None, runner)) as server,
                ):
                    yield server, start
            finally:
                process.terminate()
                if echo.is_alive():
                    echo.join()


def _has_host_tier(flags: Sequence[str]) -> bool:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--kv-offloading-size", type=float)
    return bool(parser.parse_known_args(flags)[0].kv_offloading_size)


def _await_line(output: Iterator[str], seen: list[str], pattern: str) -> str:
    while not (match := re.search(pattern, "".join(seen))):
        if not (line := next(output, "")):
            raise SystemExit("The server ended before it was ready.")
        sys.stderr.write(line)
        seen.append(line)
    return match[1]
