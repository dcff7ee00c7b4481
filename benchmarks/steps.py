"""Where a mix's time goes, in the engine alone: on the host, and in each kernel.

python -m benchmarks.steps SHAPE [MIX ...]
"""

import itertools
import random
import re
import sys
import time
from collections import Counter
from collections.abc import Sequence
from statistics import median

import torch

from benchmarks.mixes import MIXES, Request, random_prompt
from benchmarks.shapes import model_folder
from twinpod_engine.api.options import EngineOptions
from twinpod_engine.api.submission import Generation, Sampling, Submission
from twinpod_engine.engine import Engine
from twinpod_engine.startup.start import start_engine

_ids = itertools.count()


def submit(engine: Engine, requests: Sequence[Request]) -> None:
    for prompt, length in requests:
        task = Generation(max_tokens=length, sampling=Sampling(temperature=0))
        engine.submit(Submission(id=next(_ids), prompt=prompt, task=task))


def host_time(engine: Engine, running: int) -> float:
    """The median seconds that a step takes when it does not have to wait for the GPU."""
    rng = random.Random(running)
    submit(engine, [Request(random_prompt(rng, 256), 80) for _ in range(running)])
    times = []
    while engine.busy:
        torch.cuda.synchronize()
        began = time.perf_counter()
        if len(engine.step().tokens) == running:
            times.append(time.perf_counter() - began)
    return median(times)


def kernel_label(name: str) -> str:
    """cuBLAS's kernels count as one. Twinpod's have plain Python names, such as `_small_gemm`."""
    is_ours = re.fullmatch(r"_[a-z][a-z0-9_]*", name)
    return "cuBLAS" if not is_ours and ("nvjet" in name or "gemm" in name) else name[:60]


def print_profile(engine: Engine, mix: str) -> None:
    """Chained kernels overlap, so each is charged from the end of the one before."""
    submit(engine, MIXES[mix](random.Random(mix)))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        while engine.busy:
            engine.step()
    events = profile.profiler.kineto_results.events()
    on_gpu = [e for e in events if e.device_type().name == "CUDA"]
    spans = sorted((event.end_ns(), event.start_ns(), event.name()) for event in on_gpu)
    spent: Counter[str] = Counter()
    for (previous_end, _, _), (end, start, name) in itertools.pairwise(spans):
        spent[kernel_label(name)] += end - max(start, previous_end)
        spent["idle"] += max(start - previous_end, 0)
    print(f"{mix}: {spent.total() / 1e6:,.0f} ms")
    for name, nanoseconds in spent.most_common(12):
        print(f"{nanoseconds / spent.total():8.1%}  {name}")


def main(shape: str, *mixes: str) -> None:
    with model_folder(shape) as folder:
        engine = start_engine(folder, EngineOptions(load_format="dummy"))
    for running in (1, 256):
        print(f"host time a step, {running} running: {host_time(engine, running) * 1e3:.2f} ms")
    for mix in mixes:
        print_profile(engine, mix)


if __name__ == "__main__":
    main(*sys.argv[1:])
