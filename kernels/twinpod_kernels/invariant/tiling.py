"""Tiles and pipelines that all give the same bits.

Tensor cores sum 16 inputs at a time, in the inputs' order, whatever the tile's shape. So a tile may
follow the step's size, as long as one accumulator takes all of an output's inputs. Two things would
still change the order, and the rules here keep clear of both:

- Triton permutes the inputs of a dequantized operand for `mma`, and not for Hopper's `wgmma`, which
  it takes from 64 rows on. Quantized weights and an FP8 cache always get that many.
- After a loop of one turn, it moves a bias into the accumulator. Every loop gets two turns.
"""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor
from triton import next_power_of_2

from twinpod_kernels.attention.pipelines import (
    Pipeline,
    PipelineRules,
    smallest_block,
    split_pipeline,
    tile_pipeline,
)
from twinpod_kernels.attention.segments import SEGMENT_KEYS
from twinpod_kernels.attention.work import HeadShape
from twinpod_kernels.launch_triton import Gpu
from twinpod_kernels.linear.tiling import (
    SMALL_GEMM_MOST_TOKENS,
    ExpertProduct,
    Tile,
    fitted,
    grouped_gemm_tile,
    largest_hopper_tile,
    small_gemm_tile,
)
from twinpod_kernels.quantization.reference import Quantized

_WGMMA_ROWS = 64


def hopper_gemm_tile(
    tokens: int, matrix: Tensor | Quantized, element_size: int, gpu: Gpu
) -> Tile | None:
    """It takes the place of cuBLAS, which chooses its order of summation by the token count."""
    outputs, inputs = matrix.shape
    fits = isinstance(matrix, Tensor) and element_size == 2 and (outputs | inputs) % 16 == 0
    if gpu.is_hopper and fits and tokens > SMALL_GEMM_MOST_TOKENS and min(outputs, inputs) >= 256:
        return largest_hopper_tile(tokens, outputs, element_size, False, gpu)
    return None


def gemm_tile(tokens: int, matrix: Tensor | Quantized, element_size: int, gpu: Gpu) -> Tile:
    """The tile for `small_gemm`, which serves any step here. One token takes tensor cores too."""
    outputs, inputs = matrix.shape
    tile = small_gemm_tile(max(tokens, 2), outputs, inputs, element_size, gpu)
    if tile is None:
        side = 64 if tokens <= 256 or outputs < 256 else 128
        tile = Tile(
            tokens=side, outputs=side, inputs=128 // element_size, warps=side // 16, stages=4
        )
    elif tile.split_k > 1 and isinstance(matrix, Tensor):  # As many programs, with fewer rows.
        tile = replace(tile, outputs=tile.outputs // tile.split_k, inputs=2 * tile.inputs)
    return fitted(_in_two_turns(replace(tile, split_k=1), inputs), element_size, gpu)


def experts_tile(
    routes: Tensor, experts: int, matrices: Tensor | Quantized, dtype: torch.dtype, gpu: Gpu
) -> tuple[Tile, ExpertProduct]:
    """Activations are never in FP8. A tile's rows are its tokens, except beside FP4."""
    assignments = routes.numel()
    if gpu.is_hopper and isinstance(matrices, Quantized) and not matrices.is_fp4:
        assignments = max(assignments, experts * _WGMMA_ROWS // 2)
    tile = grouped_gemm_tile(assignments, experts, dtype.itemsize, gpu)
    return _in_two_turns(tile, matrices.shape[1]), "usual"


def _in_two_turns(tile: Tile, inputs: int) -> Tile:
    return replace(tile, inputs=min(tile.inputs, max(next_power_of_2(inputs) // 2, 16)))


@cache
def _tile_pipeline(shape: HeadShape, tile_count: int, in_fp8: bool, gpu: Gpu) -> Pipeline:
    """Always that of a launch with few programs, which leaves registers for a second state."""
    return tile_pipeline(shape, 0, in_fp8, gpu)._replace(block=smallest_block(shape))


@cache
def _split_pipeline(shape: HeadShape, split_count: int, in_fp8: bool, gpu: Gpu) -> Pipeline:
    """A split takes a tile's blocks, and keeps as many keys in flight as it would otherwise."""
    usual, block = split_pipeline(shape, split_count, in_fp8, gpu), smallest_block(shape)
    pipeline = usual._replace(block=block, stages=(usual.stages - 1) * usual.block // block + 1)
    if in_fp8 and gpu.is_hopper:
        return pipeline._replace(warps=4, fewest_rows=_WGMMA_ROWS)
    return pipeline


BY_SEGMENTS = PipelineRules(_tile_pipeline, _split_pipeline, lambda *_: False, SEGMENT_KEYS)
