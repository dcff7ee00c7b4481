"""What a server does beyond the mixes: sampling, streaming, long prompts and long queues."""

import json
import random
import subprocess
from functools import partial
from statistics import median
from typing import Any

from benchmarks.mixes import MIXES, Request, random_prompt, seconds_for
from benchmarks.server import TWINPOD, Server


def sampling(server: Server) -> dict[str, float]:
    """The speed of batch32 with temperature and top-p, as a share of greedy's."""
    sample = partial(server.generate, temperature=0.7, top_p=0.9)
    runs = [MIXES["batch32"](random.Random(seed)) for seed in range(4)]
    greedy = median(seconds_for(server.generate, requests) for requests in runs[:2])
    sampled = median(seconds_for(sample, requests) for requests in runs[2:])
    return {"sampled_over_greedy": greedy / sampled}


def first_token(server: Server) -> dict[str, float]:
    figures = _stream(server, clients=1, requests=9, reply_tokens=32)
    return {"median_first_token_ms": figures["first_token_ms"]["p50"]}


def streaming(server: Server) -> dict[str, float]:
    figures = _stream(server, clients=256, requests=1024, reply_tokens=256)
    return {
        "streamed_tokens_per_second": figures["tokens_per_s"],
        "median_first_token_ms_at_256": figures["first_token_ms"]["p50"],
    }


def long_prompt(server: Server) -> dict[str, float]:
    rng = random.Random("long prompt")
    return {
        f"seconds_for_{length}_tokens": seconds_for(
            server.generate, [Request(random_prompt(rng, length), 1)]
        )
        for length in (8_000, 32_000)
    }


def long_queue(server: Server) -> dict[str, float]:
    rng = random.Random("long queue")
    return {
        f"seconds_for_{count}_requests": seconds_for(
            server.generate, [Request(random_prompt(rng, 32), 16) for _ in range(count)]
        )
        for count in (1_000, 4_000)
    }


PROBES = {
    "8b": (sampling, first_token, long_prompt, long_queue),
    "0.7b": (streaming, long_queue),
    "moe": (),
}


def _stream(server: Server, clients: int, requests: int, reply_tokens: int) -> Any:
    """Chats of 500 words, text in and text out, each client waiting for its last reply."""
    flags = {
        "concurrency": clients,
        "requests": requests,
        "prompt-words": 500,
        "reply-tokens": reply_tokens,
        "processes": min(clients, 4),
    }
    command = [*TWINPOD, "bench", server.address, "--json"]
    command += [f"--{flag}={value}" for flag, value in flags.items()]
    return json.loads(subprocess.check_output(command))
