"""Captures CUDA graphs, and replays them."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm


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
    with torch.cuda.stream(stream), _collector_paused():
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


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A collection could free an earlier engine's graphs, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
