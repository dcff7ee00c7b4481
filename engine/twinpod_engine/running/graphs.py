"""CUDA graphs of the forward pass, over a ladder of step sizes."""

from bisect import bisect_left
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


def step_sizes(shape: HeadShape, row_count: int, token_budget: int) -> list[StepSize]:
    """Give the sizes to capture, by tokens: steps that only decode, and steps that have tiles."""
    decoding = [
        StepSize(tokens=tokens, outputs=None, tiles=0, splits=tokens + shape.spare_splits)
        for tokens in _ladder(min(row_count, token_budget), first=1, least_gap=16)
    ]
    tiled = [
        StepSize(
            tokens=tokens,
            outputs=min(tokens, row_count),
            tiles=tokens // shape.tile_tokens + _SPARE_TILES,
            splits=min(tokens, row_count) + shape.spare_splits,
        )
        for tokens in _ladder(min(token_budget, _MOST_TOKENS), first=16, least_gap=32)
    ]
    return sorted(decoding + tiled, key=lambda size: size.tokens)


def _ladder(last: int, first: int, least_gap: int) -> list[int]:
    """Double up to `least_gap`; after that, rungs are at most an eighth apart, or `least_gap`."""
    rungs = [first]
    while (top := rungs[-1]) < last:
        rungs.append(top + max(min(top, least_gap), 1 << top.bit_length() >> 4))
    return [*rungs[:-1], last]


@dataclass(frozen=True, slots=True)
class Graph:
    size: StepSize
    buffer: Tensor
    states: Tensor
    recording: torch.cuda.CUDAGraph

    def replay(self, buffer: Tensor) -> Tensor:
        """The graphs share their memory, so the result lasts only until the next replay."""
        self.buffer.copy_(buffer, non_blocking=True)
        self.recording.replay()
        return self.states


class Graphs:
    def __init__(self) -> None:
        self._graphs: list[Graph] = []

    def capture(
        self,
        forward: Callable[[StepSize, Tensor], Tensor],
        steps: Sequence[tuple[StepSize, Tensor]],
    ) -> None:
        """Record `forward` on each size and buffer. The largest goes first, and sizes the pool."""
        self._graphs = []
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for size, buffer in tqdm(steps[::-1], desc="Capturing CUDA graphs", disable=None):
                forward(
                    size, buffer
                )  # cuBLAS loads its kernels on first use, which no graph may do
                recording = torch.cuda.CUDAGraph()
                recording.capture_begin(pool, capture_error_mode="thread_local")
                states = forward(size, buffer)
                recording.capture_end()
                self._graphs.insert(0, Graph(size, buffer, states, recording))
        torch.cuda.current_stream().wait_stream(stream)

    def smallest_holding(self, size: StepSize) -> Graph | None:
        first = bisect_left(self._graphs, size.tokens, key=lambda graph: graph.size.tokens)
        return next((graph for graph in self._graphs[first:] if graph.size.holds(size)), None)
