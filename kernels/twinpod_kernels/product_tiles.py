"""The rule that sizes the fused product's tiles. Nothing is tuned at start."""

from dataclasses import dataclass
from functools import cache

from triton import cdiv, next_power_of_2

from twinpod_kernels.launch_triton import Gpu

MOST_TOKENS = 64  # past this, cuBLAS is faster


@dataclass(frozen=True, slots=True, kw_only=True)
class Tile:
    tokens: int
    outputs: int
    inputs: int
    splits: int = 1  # programs that share one tile's inputs
    warps: int = 4
    stages: int = 1
    prefetch: int = 512
    takes_norm: bool = False


@cache
def choose_tile(tokens: int, outputs: int, inputs: int, element_size: int, gpu: Gpu) -> Tile | None:
    """None leaves the product to cuBLAS."""
    if tokens > MOST_TOKENS:
        return None
    if tokens == 1:
        width = min(next_power_of_2(inputs), 2048 if inputs % 2048 == 0 else 1024)
        return Tile(
            tokens=1, outputs=min(4096 // width, 32), inputs=width, takes_norm=True, prefetch=0
        )
    programs = cdiv(outputs, 64)
    splits = 2 if 2 * programs <= gpu.multiprocessors and inputs >= 2048 else 1
    return Tile(
        tokens=max(next_power_of_2(tokens), 16),
        outputs=64,
        inputs=256 // element_size,
        splits=splits,
        stages=4 if tokens <= 32 else 3,
    )


@cache
def choose_expert_tile(
    visits: int, experts: int, outputs: int, element_size: int, gpu: Gpu
) -> Tile:
    """The tile is tall enough that a busy expert usually reads its weights once."""
    tokens = min(max(next_power_of_2(cdiv(3 * visits, 2 * experts)), 16), 128)
    if tokens < 128:
        return Tile(tokens=tokens, outputs=64, inputs=256 // element_size, stages=3)
    wide = gpu.shared_bytes > 200_000 and element_size == 2
    return Tile(
        tokens=128, outputs=256 if wide else 128, inputs=128 // element_size, warps=8, stages=3
    )
