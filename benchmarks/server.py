"""A `twinpod serve` with random weights, and a client that sends it many requests at once."""

import asyncio
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from threading import Thread

import uvloop

from benchmarks.mixes import Request
from benchmarks.shapes import model_folder
from twinpod import AsyncClient

TWINPOD = (sys.executable, "-m", "twinpod_services")


@dataclass(frozen=True, kw_only=True)
class Server:
    address: str
    start_seconds: float
    cache_tokens: int

    def generate(self, requests: Sequence[Request], **sampling: float) -> list[int]:
        """Greedy, unless `sampling` says otherwise."""
        return uvloop.run(self._generate(requests, {"temperature": 0, **sampling}))

    async def _generate(self, requests: Sequence[Request], sampling: dict[str, float]) -> list[int]:
        async with AsyncClient(self.address) as client:

            async def call(request: Request) -> int:
                parts = client.generate(
                    request.prompt,
                    max_tokens=request.reply_length,
                    sampling=sampling,
                    ignore_eos=True,
                    whole_choices=True,
                )
                return sum([len(part.token_ids) async for part in parts])

            return await asyncio.gather(*map(call, requests))


@contextmanager
def serving(shape: str, flags: Sequence[str] = ()) -> Iterator[Server]:
    """The start is a cold one: no kernel has been compiled before."""
    with model_folder(shape) as folder, TemporaryDirectory() as kernel_cache:
        began = time.perf_counter()
        with subprocess.Popen(
            [*TWINPOD, "serve", folder, "--load-format", "dummy", "--port", "0", *flags],
            env=os.environ | {"TRITON_CACHE_DIR": kernel_cache},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            try:
                assert process.stdout is not None
                cache_tokens = _await_line(process.stdout, r"KV cache holds ([\d,]+)")
                address = _await_line(process.stdout, r"is ready at (\S+)")
                Thread(target=sys.stderr.writelines, args=(process.stdout,), daemon=True).start()
                yield Server(
                    address=address,
                    start_seconds=time.perf_counter() - began,
                    cache_tokens=int(cache_tokens.replace(",", "")),
                )
            finally:
                process.terminate()


def _await_line(output: Iterator[str], pattern: str) -> str:
    for line in output:
        sys.stderr.write(line)
        if match := re.search(pattern, line):
            return match[1]
    raise SystemExit("The server ended before it was ready.")
