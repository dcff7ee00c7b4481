"""Shows that a shape's random weights spread tokens over the experts.

If they did not, a step would read fewer weights, and seem faster than a real model's.

python -m benchmarks.experts SHAPE [VLLM_SITE]
"""

import random
import sys
from dataclasses import replace
from pathlib import Path
from statistics import mean

from torch import Tensor

from benchmarks import peer
from benchmarks.mixes import MIXES, Request
from benchmarks.shapes import model_folder
from benchmarks.steps import submit
from twinpod_engine.api.options import EngineOptions
from twinpod_engine.startup.start import start_engine
from twinpod_kernels.kernel_set import triton_kernels
from twinpod_kernels.moe.reference import Experts, route
from twinpod_kernels.norm import Norm

_STEPS = 32


def routes(shape: str, prompts: list[list[int]], steps: int) -> list[list[int]]:
    """As `peer.routes`."""
    kernels, chosen = triton_kernels(), []

    def mix_experts(
        x: Tensor, norm: Norm | None, logits: Tensor, experts: Experts, stream: Tensor
    ) -> None:
        if len(x) == len(prompts):
            chosen.append(route(logits, experts.routing)[0].flatten().tolist())
        kernels.mix_experts(x, norm, logits, experts, stream)

    options = EngineOptions(
        load_format="dummy", enforce_eager=True, max_model_len=8192, num_gpu_blocks_override=512
    )
    with model_folder(shape) as folder:
        engine = start_engine(folder, options, replace(kernels, mix_experts=mix_experts))
    chosen.clear()  # those of the warm-up
    submit(engine, [Request(prompt, steps + 1) for prompt in prompts])
    while engine.busy:
        engine.step()
    return chosen


def report(label: str, chosen: list[list[int]]) -> None:
    read, used = mean(len(set(each)) for each in chosen), len(set().union(*chosen))
    print(f"{label}: in a step of batch32, a layer reads {read:.1f} of the {used} experts in use")


def main(shape: str, vllm_site: str = "") -> None:
    prompts = [prompt for prompt, _ in MIXES["batch32"](random.Random(0))]
    if vllm_site:  # It goes first, since it gives the card back.
        report("vLLM", peer.in_vllm(Path(vllm_site), peer.routes, shape, prompts, _STEPS))
    report("Twinpod", routes(shape, prompts, _STEPS))


if __name__ == "__main__":
    main(*sys.argv[1:])
