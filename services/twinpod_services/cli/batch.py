"""`twinpod batch`: runs a file of requests in OpenAI's batch format against a server."""

import asyncio
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import aiohttp
from tqdm import tqdm

from twinpod_services.cli.batch_files import Line, Results, read_lines
from twinpod_services.cli.dialing import Dialing
from twinpod_services.errors import FatalError

_BUSY = 429
_WRONG_DOOR = (401, 403, 404, 405)
_PAUSE_SECONDS = 1.0
_CONNECT_SECONDS = 10


def run_batch(source: Path, target: Path, url: str, dialing: Dialing, concurrency: int) -> None:
    try:
        if target.exists() and source.samefile(target):
            raise FatalError(f"{source} cannot take its own results")
        with source.open("rb") as file:
            total = sum(1 for _ in read_lines(file))
            file.seek(0)
            with Results(target) as results, tqdm(total=total, unit="request", disable=None) as bar:
                asyncio.run(
                    _Run(url, results, bar).send_all(read_lines(file), dialing, concurrency)
                )
    except OSError as error:
        raise FatalError(
            f"cannot use {error.filename or target}: {error.strerror or error}"
        ) from error
    print(f"{target} holds {results.count} results; {results.failures} are errors", file=sys.stderr)


class _Run:
    def __init__(self, url: str, results: Results, bar: "tqdm[NoReturn]") -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._results = results
        self._bar = bar

    async def send_all(self, lines: Iterator[Line], dialing: Dialing, concurrency: int) -> None:
        async with dialing.http_session(sock_connect=_CONNECT_SECONDS) as session:
            senders = [asyncio.create_task(self._send(session, lines)) for _ in range(concurrency)]
            try:
                await asyncio.gather(*senders)
            finally:
                for sender in senders:
                    sender.cancel()
                await asyncio.wait(senders)

    async def _send(self, session: aiohttp.ClientSession, lines: Iterator[Line]) -> None:
        for line in lines:
            if line in self._results:
                pass
            elif line.problem:
                self._results.add_problem(line)
                tqdm.write(line.problem, file=sys.stderr)
            else:
                self._results.add_response(line, *await self._post(session, line))
            self._bar.update()

    async def _post(self, session: aiohttp.ClientSession, line: Line) -> tuple[int, object]:
        """A failure of the server's is no result: the line is left for the next run."""
        try:
            while True:
                async with session.post(self._url + line.url, json=line.body) as response:
                    status, body = response.status, json.loads(await response.read())
                if (status >= 500 and "'aborted'" not in str(body)) or (
                    status in _WRONG_DOOR and "model_not_found" not in str(body)
                ):
                    raise ValueError(f"it answers {status}: {body}")
                if status != _BUSY:
                    return status, body
                await asyncio.sleep(_PAUSE_SECONDS)
        except (aiohttp.ClientError, ValueError) as error:
            raise FatalError(
                f"no answer from {self._url} ({error}); when `twinpod serve` is up, "
                "the same command goes on from here"
            ) from error
