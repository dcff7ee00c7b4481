"""CUDA graphs, and the ladder of step sizes that they are captured at."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from twinpod_engine.running.layout import StepSize
from twinpod_kernels.attention_work import HeadShape

# A larger step keeps the GPU busy for longer than Python takes to launch it.
_MOST_TOKENS = 2048
# Each prompt in a step can leave one tile part empty. Steps with more prompts go up the ladder.
_SPARE_TILES = 24


def step_sizes(shape: HeadShape, most_draws: int, token_budget: int) -> list[StepSize]:
    """Give the sizes to capture, by tokens: steps that only decode, and steps that have tiles."""
    decoding = [
        StepSize(tokens=tokens, outputs=None, tiles=0, splits=tokens + shape.spare_splits)
        for tokens in _ladder(min(most_draws, token_budget), first=1, least_gap=16)
    ]
    tiled = [
        StepSize(
            tokens=tokens,
            outputs=min(tokens, most_draws),
            tiles=tokens // shape.tile_tokens + _SPARE_TILES,
            splits=min(tokens, most_draws) + shape.spare_splits,
        )
        for tokens in _ladder(min(token_budget, _MOST_TOKENS), first=16, least_gap=32)
    ]
    return sorted(decoding + tiled, key=lambda size: size.tokens)


def _ladder(last: int, first: int, least_gap: int) -> list[int]:
    """Double up to `least_gap`, which grows to 64 at 256 tokens, and to an eighth from 512 on.

    Past 256, cuBLAS can take longer for a size between two multiples of 64 than for the larger.
    """
    rungs = [first]
    while (top := rungs[-1]) < last:
        gap = min(top, least_gap) if top < 256 else max(1 << top.bit_length() >> 4, 64)
        rungs.append(top + gap)
    return [*rungs[:-1], last]


@dataclass(frozen=True, slots=True)
class Graph:
    recording: torch.cuda.CUDAGraph
    result: Tensor

    def replay(self) -> Tensor:
        """Graphs that were captured together share memory: a result lasts until the next replay."""
        self.recording.replay()
        return self.result


def capture(launches: Sequence[Callable[[], Tensor]], subject: str) -> list[Graph]:
    """Record the launches, given smallest first. The largest is taken first, to size the pool."""
    graphs = []
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for launch in tqdm(launches[::-1], desc=f"Capturing {subject}", disable=None):
            launch()  # Kernels load on first use, which no graph may do.
            recording = torch.cuda.CUDAGraph()
            recording.capture_begin(pool, capture_error_mode="thread_local")
            try:
                graphs.append(Graph(recording, launch()))
            finally:  # A capture that is left open makes every later call to CUDA fail.
                recording.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graphs[::-1]
