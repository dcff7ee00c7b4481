"""Real engines in float32, behind a tokenizer pod that has no torch."""

import signal
from contextlib import ExitStack, contextmanager

import openai

from tests.services.pods import (
    ENGINE_EXTRA,
    engine_load,
    eventually,
    start,
    wait_for_engines,
    without_modules,
)


@contextmanager
def serving(folder, scratch, engine_count, *more):
    flags = ["--device=cpu", "--dtype=float32", "--cpu-kv-cache-gb=0.3", *more]
    with ExitStack() as stack:
        engines = [
            stack.enter_context(start("engine", folder, *flags)) for _ in range(engine_count)
        ]
        flags = [f"--engine={engine.address}" for engine in engines]
        pod = stack.enter_context(
            start("tokenizer", *flags, **without_modules(scratch, *ENGINE_EXTRA))
        )
        wait_for_engines(pod, engine_count)
        pod.engines, pod.openai = engines, openai.OpenAI(base_url=f"{pod.url}/v1", api_key="none")
        yield pod
        assert "Traceback" not in pod.output


def kill_the_busy_engine(engines):
    [busy] = eventually(
        lambda: [each for each in engines if engine_load(each.address).running_count], 30
    )
    busy.signal_all(signal.SIGKILL)
