"""Seconds of audio that a server transcribes in a second, over OpenAI's API."""

import asyncio
import io
import random
import re
import time
import wave
from typing import Any

import aiohttp
import uvloop

from twinpod_engine.api.submission import SAMPLE_RATE
from twinpod_services.cli.bench_calls import Target
from twinpod_services.cli.bench_figures import percentiles_ms
from twinpod_services.errors import FatalError

_CLIENTS, _CALLS = 64, 8  # Each client makes its calls one after the other.
_SECONDS, _REPLY_TOKENS = 30, 100  # about the pace of speech
_FIELDS = {"language": "en", "temperature": "0", "max_completion_tokens": str(_REPLY_TOKENS)}
# A stream tells how many tokens it had. Nor does vLLM try one again at higher temperatures, as it
# does other replies that look as poor as those of random weights.
_FIELDS |= {"stream": "true", "stream_include_usage": "true"}
_COUNT = re.compile(rf'"(output|completion)_tokens": ?{_REPLY_TOKENS}\b')


def transcriptions(target: Target, rng: random.Random) -> dict[str, Any]:
    """64 clients send WAV files of 30 seconds, no two alike, and stream 100 tokens for each."""
    try:
        seconds, waits = uvloop.run(_run(target, rng))
    except aiohttp.ClientError as error:
        raise FatalError(f"no answer from {target.address}: {error}") from None
    return {
        "audio_seconds_per_s": round(len(waits) * _SECONDS / seconds, 1),
        "requests_per_s": round(len(waits) / seconds, 2),
        "latency_ms": percentiles_ms(waits),
    }


async def _run(target: Target, rng: random.Random) -> tuple[float, list[float]]:
    """Give the seconds that all calls took together, and those of each."""
    url = target.address.rstrip("/").removesuffix("/v1") + "/v1/audio/transcriptions"
    files = [[_noise(rng) for _ in range(_CALLS)] for _ in range(_CLIENTS)]
    waits = []

    async def transcribe(file: bytes) -> None:
        form = aiohttp.FormData(_FIELDS | {"model": target.model})
        form.add_field("file", file, filename="noise.wav", content_type="audio/wav")
        async with session.post(url, data=form) as response:
            if not response.ok:
                raise FatalError(f"{url} answers {response.status}: {await response.text()}")
            if not _COUNT.search(await response.text()):
                raise FatalError("a reply has the wrong length, so the time means nothing")

    async def client(own: list[bytes]) -> None:
        for file in own:
            sent_at = time.monotonic()
            await transcribe(file)
            waits.append(time.monotonic() - sent_at)

    async with target.credentials.http_session() as session:
        await asyncio.gather(*(transcribe(_noise(rng)) for _ in files))  # a warm-up
        began = time.monotonic()
        await asyncio.gather(*map(client, files))
        return time.monotonic() - began, waits


def _noise(rng: random.Random) -> bytes:
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes(rng.randbytes(2 * _SECONDS * SAMPLE_RATE))
    return buffer.getvalue()
