"""Traffic for any server of OpenAI's API. Each load is seeded and bounded, and gives figures."""

import asyncio
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import islice, takewhile
from typing import Any

import uvloop

from benchmarks.mixes import Request, random_prompt
from benchmarks.transcription import transcriptions
from twinpod_services.cli.bench_calls import Call, Target, connect
from twinpod_services.cli.bench_figures import Figures, percentiles_ms
from twinpod_services.cli.bench_load import Load, Sample, poisson_arrivals, run_loads
from twinpod_services.cli.bench_prompts import random_calls
from twinpod_services.cli.credentials import ClientCredentials
from twinpod_services.errors import FatalError

KEYS = ("first", "second")  # Calls show the first, unless their load says otherwise.
_PROCESSES = 4
_PATIENCE_SECONDS = 90  # from when a load's last call is due

Measure = Callable[[Target, random.Random], dict[str, Any]]


def intruder(target: Target, rng: random.Random) -> dict[str, Any]:
    """Sixteen streams, then a prompt of 30,000 tokens, and a short prompt just behind it."""
    calls = [Call(random_prompt(rng, 200), 300, due=index / 1000) for index in range(16)]
    calls += [Call(random_prompt(rng, 30_000), 2, 0.7), Call(random_prompt(rng, 50), 2, 0.85)]
    *streams, long, short = _send(target, calls)
    return {
        "longest_pause_ms": round(1e3 * max(stream.longest_pause for stream in streams), 1),
        "long_first_token_ms": round(1e3 * long.time_to_first_token, 1),
        "short_first_token_ms": round(1e3 * short.time_to_first_token, 1),
    }


def arrivals(target: Target, rng: random.Random, *, rate: float, seconds: float) -> dict[str, Any]:
    """Poisson arrivals, with log-normal prompts about 600 tokens, and replies of 100 to 400."""
    calls: list[Call] = []
    for due in takewhile(lambda due: due < seconds or not calls, poisson_arrivals(rate, rng)):
        length = min(max(int(rng.lognormvariate(6.4, 1.1)), 16), 16_000)
        calls.append(Call(random_prompt(rng, length), rng.randint(100, 400), due))
    samples = _send(target, calls)
    figures = Figures.of(samples, request_rate=rate)
    # Far below 1, tokens came in bunches or had no text, and pauses are overstated.
    events_per_token = sum(sample.events for sample in samples) / figures.reply_tokens
    return asdict(figures) | {"events_per_token": round(events_per_token, 2)}


def long_context(target: Target, rng: random.Random) -> dict[str, Any]:
    """Eight prompts of 30,000 tokens at once. Then 256 tokens after each, from the cache."""
    prompts = [random_prompt(rng, 30_000) for _ in range(8)]
    prefill = _burst(target, [Call(prompt, 1) for prompt in prompts])
    decode = _burst(target, [Call(prompt, 256) for prompt in prompts])
    return {
        "prompt_tokens_per_s": round(prefill.prompt_tokens / prefill.seconds, 1),
        "tokens_per_s": decode.tokens_per_s,
    }


def two_keys(target: Target, rng: random.Random) -> dict[str, Any]:
    """One key keeps 2,000 requests queued behind 512 that run. Another sends one a second.

    The first key leaves after 16 seconds, so the waits at a server with one queue are understated.
    """
    lengths = [(rng.randint(100, 1024), rng.randint(100, 512)) for _ in range(5000)]
    many = [Call(random_prompt(rng, prompt), reply) for prompt, reply in lengths]
    few = [Call(random_prompt(rng, 128), 16, due) for due in range(3, 16)]
    second = replace(target, credentials=ClientCredentials(key=KEYS[1]))
    heavy, light = run_loads(
        Load(replace(target, stream=False), many, 2000 + 512, _PROCESSES, time_limit=16),
        Load(second, few, time_limit=_PATIENCE_SECONDS),
    )
    _check(few, light)
    return {
        "first_token_ms": percentiles_ms(sample.time_to_first_token for sample in light),
        "first_key_requests": len(heavy),
    }


def restore(target: Target, rng: random.Random) -> dict[str, Any]:
    """A prompt of 30,000 tokens comes again, after 600,000 others have pushed it off the GPU."""
    prompt, *others = (random_prompt(rng, 30_000) for _ in range(21))
    _burst(target, [Call(prompt, 1)])
    _burst(target, [Call(other, 1) for other in others])
    [again] = _send(target, [Call(prompt, 2)])
    return {"first_token_ms": round(1e3 * again.time_to_first_token, 1)}


def long_chats(target: Target, rng: random.Random) -> dict[str, Any]:
    """64 chats of 12,000 tokens take turns. The two turns after the first are timed."""
    chats, turns = [random_prompt(rng, 12_000) for _ in range(64)], []
    for _ in range(3):
        turns.append(_burst(target, [Call(chat, 32) for chat in chats]))
        chats = [chat + random_prompt(rng, 200) for chat in chats]
    return {"seconds_per_turn": round(sum(turn.seconds for turn in turns[1:]) / 2, 2)}


def offline(target: Target, rng: random.Random) -> dict[str, Any]:
    """4,000 requests at once, of 128 tokens in and 128 out."""
    figures = _burst(target, [Call(random_prompt(rng, 128), 128) for _ in range(4000)])
    return {"tokens_per_s": figures.tokens_per_s, "seconds": figures.seconds}


def streams(target: Target, _: random.Random) -> dict[str, Any]:
    """256 clients stream 1,024 chats between them, of 500 words in and 256 tokens out."""
    calls = list(islice(random_calls(500, 256), 1024))
    return asdict(Figures.of(_send(target, calls, concurrency=256), concurrency=256))


_FIXED: dict[str, Measure] = {
    each.__name__: each
    for each in (
        intruder,
        long_context,
        two_keys,
        restore,
        long_chats,
        offline,
        streams,
        transcriptions,
    )
}
LOADS = ("arrivals", *_FIXED)


def measure_loads(
    target: Target, names: Sequence[str], repeats: int, rates: Sequence[float], seconds: float
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each run's load and figures. A run that fails gives its `error`, and the rest go on."""
    target = replace(target, credentials=ClientCredentials(key=KEYS[0]))
    rng = random.Random("warm-up")
    if set(names) != {transcriptions.__name__}:  # A model of speech takes no text.
        _send(target, [Call(random_prompt(rng, 2**power), 8) for power in range(4, 14)])
    at_rates = {rate: partial(arrivals, rate=rate, seconds=seconds) for rate in rates}
    for repeat in range(repeats):
        for name in names:
            for rate, run in at_rates.items() if name == "arrivals" else [(0, _FIXED[name])]:
                try:
                    yield name, run(target, random.Random(f"{name} {rate:g} {repeat}"))
                except FatalError as error:
                    yield name, {"error": str(error)}


def generate_at_once(target: Target, requests: Sequence[Request]) -> list[int]:
    """Send a mix from this process, as `Server.generate` does. Give each reply's length."""

    async def run() -> list[int]:
        async with connect(replace(target, stream=False)) as encode:
            replies = []
            for request in requests:
                replies.append(asyncio.ensure_future(encode(Call(*request))()))
                await asyncio.sleep(0)  # It is sent while the next is built.
            return [reply.reply_tokens for reply in await asyncio.gather(*replies)]

    return uvloop.run(run())


def _send(target: Target, calls: Sequence[Call], concurrency: int | None = None) -> list[Sample]:
    time_limit = (calls[-1].due or 0) + _PATIENCE_SECONDS
    [samples] = run_loads(Load(target, calls, concurrency, _PROCESSES, time_limit))
    _check(calls, samples)
    return samples


def _burst(target: Target, calls: Sequence[Call]) -> Figures:
    return Figures.of(_send(replace(target, stream=False), calls))


def _check(calls: Sequence[Call], samples: Sequence[Sample]) -> None:
    if len(samples) < len(calls):
        raise FatalError(f"only {len(samples)} of {len(calls)} calls ended in time")
    if sum(s.reply_tokens for s in samples) != sum(call.reply_tokens for call in calls):
        raise FatalError("a reply has the wrong length, so the time means nothing")
