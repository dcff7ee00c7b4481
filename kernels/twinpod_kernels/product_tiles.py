"""The rule that sizes the fused product's tiles. Nothing is tuned at start."""

from dataclasses import dataclass, replace
from functools import cache

from triton import cdiv, next_power_of_2

from twinpod_kernels.launch_triton import Gpu

MOST_TOKENS = 64  # past this, cuBLAS is faster
_MOST_TOKENS_BEFORE_WIDENING = 256


@dataclass(frozen=True, slots=True, kw_only=True)
class Tile:
    tokens: int
    outputs: int
    inputs: int
    splits: int = 1  # programs that share one tile's inputs
    warps: int = 4
    stages: int = 1
    prefetch: int = 0  # weights of each row asked into L2 while the kernel in front still runs


@cache
def choose_tile(tokens: int, outputs: int, inputs: int, element_size: int, gpu: Gpu) -> Tile | None:
    """None leaves the product to cuBLAS."""
    if tokens > MOST_TOKENS:
        return None
    if tokens == 1:
        return _vector_tile(outputs, inputs)
    # Too few programs cannot keep the memory busy, so long rows are shared among several.
    room = gpu.multiprocessors // cdiv(outputs, 64)
    splits = 1 if inputs < 2048 or room < 2 else 2 if room < 4 else 4
    tile = Tile(
        tokens=max(next_power_of_2(tokens), 16),
        outputs=128 if outputs >= 128 * gpu.multiprocessors else 64,
        inputs=256 // element_size,
        splits=splits,
        stages=4 if splits == 1 else 6,
        prefetch=256 if splits == 1 else 512,
    )
    return _fitted(tile, element_size, gpu)


@cache
def choose_quantized_tile(
    tokens: int, outputs: int, inputs: int, element_size: int, gpu: Gpu, must_widen: bool
) -> Tile | None:
    """Widening a matrix for cuBLAS moves twice its wide size, so the fused product goes further."""
    if must_widen and tokens <= _MOST_TOKENS_BEFORE_WIDENING:
        tokens = min(tokens, MOST_TOKENS)
    tile = choose_tile(tokens, outputs, inputs, element_size, gpu)
    if tile and tokens == 1 and inputs >= 4096:  # Twice the rows keep as many bytes in flight.
        return replace(tile, outputs=2 * tile.outputs)
    return tile


def _vector_tile(outputs: int, inputs: int) -> Tile:
    if inputs < 4096:  # over in microseconds, so every weight is asked for at once
        width = min(next_power_of_2(inputs), 1024)
        return Tile(tokens=1, outputs=min(8192 // width, 32), inputs=width, prefetch=4096)
    if outputs > inputs:
        return Tile(tokens=1, outputs=2, inputs=1024)
    return Tile(tokens=1, outputs=4, inputs=2048, warps=8)


@cache
def choose_expert_tile(visits: int, experts: int, element_size: int, gpu: Gpu) -> Tile:
    """The tile is tall enough that a busy expert usually reads its weights once."""
    tokens = min(max(next_power_of_2(cdiv(3 * visits, 2 * experts)), 16), 128)
    outputs = max(2 * tokens, 64) if gpu.roomy and element_size == 2 else 64
    tile = Tile(
        tokens=tokens,
        outputs=outputs,
        inputs=(32768 if gpu.roomy else 16384) // max(outputs, 2 * tokens) // element_size,
        warps=8 if tokens == 128 else 4,
        stages=4,
    )
    return _fitted(tile, element_size, gpu)


def _fitted(tile: Tile, element_size: int, gpu: Gpu) -> Tile:
    """Drop the stages that the card's shared memory has no room for."""
    stage_bytes = (tile.tokens + tile.outputs) * tile.inputs * element_size
    return replace(tile, stages=min(tile.stages, gpu.shared_bytes // stage_bytes))
