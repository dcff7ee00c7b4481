"""vLLM, at its defaults: its server, and for what a server does not tell, its in-process engine.

The engine's process imports this module with no Twinpod on its path.
"""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from importlib import import_module
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np

from benchmarks.mixes import Request
from benchmarks.shapes import ENCODER, is_whisper, model_folder

VLLM_MODEL = "peer"
_HOST = "127.0.0.1"
_MEMORY_SHARE = 0.92  # Twinpod's default. At its own, vLLM runs out of memory.
_WORKER = "benchmarks.peer_worker.Worker"
_SERVER_FLAGS = (
    f"--host={_HOST}",
    f"--served-model-name={VLLM_MODEL}",
    f"--gpu-memory-utilization={_MEMORY_SHARE}",
    "--load-format=dummy",
    f"--worker-cls={_WORKER}",
    "--api-server-count=4",
    "--disable-uvicorn-access-log",
)
# Keep vLLM off the network, and away from the two libraries that would need a CUDA compiler.
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": _HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


def in_vllm(site: Path, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function of this module in a process that has vLLM. JSON goes in and comes out."""
    with NamedTemporaryFile() as file:
        Path(file.name).write_text(json.dumps(arguments))
        command = [sys.executable, "-m", "benchmarks.peer", function.__name__, file.name]
        subprocess.run(command, env=_environment(site), stdout=sys.stderr, check=True)
        return json.load(file)


@contextmanager
def serving_vllm(
    site: Path, shape: str, keys: Sequence[str], flags: Sequence[str]
) -> Iterator[str]:
    """Gives the server's URL, once it is healthy. `site` holds the `vllm` package."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with model_folder(shape) as folder:
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder)]
        command += [f"--port={port}", *_SERVER_FLAGS, *flags, "--api-key", *keys]
        if shape != ENCODER and not is_whisper(shape):
            command.append("--tokenizer-mode=mistral")
        with subprocess.Popen(command, env=_environment(site), stdout=sys.stderr) as process:
            try:
                while not _is_healthy(port):
                    if process.poll() is not None:
                        raise SystemExit("vLLM's server ended before it was ready.")
                    time.sleep(1)
                yield f"http://{_HOST}:{port}"
            finally:
                process.terminate()


def _environment(site: Path) -> dict[str, str]:
    return os.environ | _ENVIRONMENT | {"PYTHONPATH": str(site.resolve())}


def _is_healthy(port: int) -> bool:
    with closing(HTTPConnection(_HOST, port, timeout=5)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False


@contextmanager
def _engine(shape: str, **settings: Any) -> Iterator[Any]:
    with model_folder(shape) as folder:
        (folder / "tekken.json").unlink()  # It is given ids, and makes no text.
        engine = import_module("vllm").LLM(
            str(folder),
            load_format="dummy",
            worker_cls=_WORKER,
            skip_tokenizer_init=True,
            max_model_len=8192,
            gpu_memory_utilization=_MEMORY_SHARE,
            **settings,
        )
        try:
            yield engine
        finally:  # Python would otherwise wait for the engine's process as it exits.
            engine.llm_engine.engine_core.shutdown()


def _generate(engine: Any, requests: Sequence[Request]) -> Any:
    sampling = partial(import_module("vllm").SamplingParams, temperature=0, ignore_eos=True)
    return engine.generate(
        [{"prompt_token_ids": request.prompt} for request in requests],
        [sampling(max_tokens=length) for _, length in requests],
        use_tqdm=False,
    )


def step_seconds(
    shape: str, batches: list[list[list[int]]], drafts: int, head: str | None
) -> list[float]:
    """Of a decoding step for each batch of prompts, with any EAGLE-3 head.

    A long reply less a short one leaves decoding alone. Accepted drafts took no step.
    """
    speculation = head and {"method": "eagle3", "model": head, "num_speculative_tokens": drafts}
    with _engine(shape, speculative_config=speculation, disable_log_stats=False) as engine:

        def accepted() -> int:
            name = "vllm:spec_decode_num_accepted_tokens"
            return sum(metric.value for metric in engine.get_metrics() if metric.name == name)

        def run(prompts: list[list[int]], length: int) -> tuple[float, float]:
            before, began = accepted(), time.perf_counter()
            _generate(engine, [Request(prompt, length) for prompt in prompts])
            return time.perf_counter() - began, length - (accepted() - before) / len(prompts)

        pairs = [[min(run(each, n) for _ in range(2)) for n in (16, 256)] for each in batches]
    return [(long[0] - short[0]) / (long[1] - short[1]) for short, long in pairs]


def routes(shape: str, prompts: list[list[int]], steps: int) -> Any:
    """The experts that the last steps of decoding choose: [steps * layers, requests * k]."""
    with _engine(
        shape, enforce_eager=True, enable_return_routed_experts=True, kv_cache_memory_bytes=6 << 30
    ) as engine:
        replies = _generate(engine, [Request(prompt, steps + 1) for prompt in prompts])
    chosen = np.stack([reply.outputs[0].routed_experts[-steps:] for reply in replies], axis=2)
    chosen = chosen.reshape(-1, chosen[0, 0].size)
    return chosen[chosen.any(axis=1)].tolist()  # A layer with no experts leaves zeros.


if __name__ == "__main__":
    _function, _file = globals()[sys.argv[1]], Path(sys.argv[2])
    _file.write_text(json.dumps(_function(*json.loads(_file.read_text()))))
