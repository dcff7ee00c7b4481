"""Times vLLM's in-process engine on the mixes, at its defaults, in a process of its own."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from benchmarks.mixes import Request, measure
from benchmarks.shapes import model_folder

# Keep vLLM off the network, and away from the two libraries that would need a CUDA compiler.
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


def time_vllm(site: Path, shape: str, mixes: Sequence[str], repeats: int) -> Any:
    """`site` is the folder that holds the `vllm` package."""
    with NamedTemporaryFile() as report:
        subprocess.run(
            [sys.executable, "-m", "benchmarks.peer", report.name, shape, str(repeats), *mixes],
            env=os.environ | _ENVIRONMENT | {"PYTHONPATH": str(site.resolve())},
            stdout=sys.stderr,
            check=True,
        )
        return json.load(report)


def _main(report: str, shape: str, repeats: str, *mixes: str) -> None:
    with model_folder(shape) as folder:
        (folder / "tekken.json").unlink()  # It is given ids, and makes no text.
        began = time.perf_counter()
        vllm = import_module("vllm")
        engine = vllm.LLM(
            str(folder), load_format="dummy", skip_tokenizer_init=True, max_model_len=8192
        )
        start_seconds = time.perf_counter() - began

        def generate(requests: Sequence[Request]) -> list[int]:
            replies = engine.generate(
                [{"prompt_token_ids": request.prompt} for request in requests],
                [
                    vllm.SamplingParams(max_tokens=length, temperature=0, ignore_eos=True)
                    for _, length in requests
                ],
                use_tqdm=False,
            )
            return [len(reply.outputs[0].token_ids) for reply in replies]

        rates = measure(generate, mixes, int(repeats))
    figures = {"version": vllm.__version__, "start_seconds": start_seconds, "rates": rates}
    Path(report).write_text(json.dumps(figures))


if __name__ == "__main__":
    _main(*sys.argv[1:])
