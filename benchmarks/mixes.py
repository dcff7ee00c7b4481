"""The request mixes, and the way that any engine is timed on them."""

import random
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchmarks.shapes import VOCABULARY_SIZE

_FIRST_PLAIN_ID = 1000  # tekken's special tokens come before


class Request(NamedTuple):
    prompt: list[int]
    reply_length: int


# Submits the requests at once, ignoring end of sequence, and gives each reply's length.
Generate = Callable[[Sequence[Request]], list[int]]
# Tokens per second for each repeat, by mix.
Rates = dict[str, list[float]]


def random_prompt(rng: random.Random, length: int) -> list[int]:
    return rng.choices(range(_FIRST_PLAIN_ID, VOCABULARY_SIZE), k=length)


def _uniform(count: int, prompt: int, reply: int) -> Callable[[random.Random], list[Request]]:
    return lambda rng: [Request(random_prompt(rng, prompt), reply) for _ in range(count)]


def _mixed(rng: random.Random) -> list[Request]:
    lengths = [(rng.randint(100, 1024), rng.randint(100, 512)) for _ in range(384)]
    return [Request(random_prompt(rng, prompt), reply) for prompt, reply in lengths]


def _shared_prefix(rng: random.Random) -> list[Request]:
    prefixes = [random_prompt(rng, 2048) for _ in range(4)]
    return [Request(prefix + random_prompt(rng, 64), 128) for prefix in prefixes * 64]


MIXES = {
    "single": _uniform(1, prompt=128, reply=256),
    "batch32": _uniform(32, prompt=512, reply=256),
    "mixed": _mixed,
    "prefill": _uniform(24, prompt=4096, reply=1),
    "shared_prefix": _shared_prefix,
}


def seconds_for(generate: Generate, requests: Sequence[Request]) -> float:
    began = time.perf_counter()
    lengths = generate(requests)
    seconds = time.perf_counter() - began
    if lengths != [request.reply_length for request in requests]:
        raise RuntimeError("a reply has the wrong length, so the time means nothing")
    return seconds


def measure(generate: Generate, mixes: Sequence[str], repeats: int) -> Rates:
    """Count generated tokens, or for `prefill` prompt tokens. Every run has prompts of its own."""
    rates: Rates = {mix: [] for mix in mixes}
    for mix in mixes:  # The prompts and a few steps of decoding warm an engine up.
        requests = MIXES[mix](random.Random(mix))
        generate([Request(prompt, min(length, 8)) for prompt, length in requests])
    for repeat in range(repeats):
        for mix in mixes:
            requests = MIXES[mix](random.Random(f"{mix} {repeat}"))
            tokens = sum(len(r.prompt) if mix == "prefill" else r.reply_length for r in requests)
            rates[mix].append(tokens / seconds_for(generate, requests))
    return rates
