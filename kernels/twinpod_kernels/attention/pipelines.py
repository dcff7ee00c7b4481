"""The rule that says how the attention kernels walk over keys. Nothing is tuned at start.

A launch with few programs gives each a deep pipeline. One with many keeps them small, so that
several share a multiprocessor and hide each other's waits.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from triton import next_power_of_2

from twinpod_kernels.attention.kv_cache import PagedCache
from twinpod_kernels.attention.spec import AttentionSpec
from twinpod_kernels.attention.work import HeadShape
from twinpod_kernels.launch_triton import Gpu


class Pipeline(NamedTuple):
    block: int  # keys a turn
    warps: int
    stages: int
    registers: int | None = None  # the most that a thread may have
    prefetch: int = 0  # keys asked into L2 while the kernel in front still runs
    fewest_rows: int = 16  # of a split's queries, with padding; `tl.dot` takes no fewer


class PipelineRules(NamedTuple):
    """`FASTEST` shows what each function takes."""

    tiles: Callable[[HeadShape, int, bool, Gpu], Pipeline]
    splits: Callable[[HeadShape, int, bool, Gpu], Pipeline]
    takes_hopper_attention: Callable[[HeadShape, PagedCache, AttentionSpec, Gpu], bool]
    segment: int = 0  # as in `KeyLayout`


def fits_hopper_attention(
    shape: HeadShape, cache: PagedCache, spec: AttentionSpec, gpu: Gpu
) -> bool:
    """Its tensor cores read whole pages as they lie, and a tile may begin at any 64th key."""
    return (
        gpu.is_hopper
        and cache.pages.element_size() == 2
        and shape.head_size in (64, 128, 256)
        and shape.tile_rows == 128
        and cache.geometry.page_size in (16, 32, 64)
        and not spec.alibi_heads
        and spec.relative_bias is None
    )


@cache
def tile_pipeline(shape: HeadShape, tile_count: int, in_fp8: bool, gpu: Gpu) -> Pipeline:
    if shape.large_heads:
        return _tile_pipeline_of_large_heads(shape, in_fp8, gpu)
    if not gpu.has_large_smem:
        return Pipeline(block=64, warps=8, stages=2)
    if tile_count * shape.kv_heads < 2.5 * gpu.multiprocessors:
        return Pipeline(block=64, warps=8, stages=3)
    if in_fp8:  # Dequantizing a block needs more registers than eight warps can have.
        return Pipeline(block=64, warps=4, stages=2)
    return Pipeline(block=64, warps=8, stages=3 if shape.head_size <= 64 else 2, registers=128)


@cache
def split_pipeline(shape: HeadShape, split_count: int, in_fp8: bool, gpu: Gpu) -> Pipeline:
    if shape.large_heads:
        return _split_pipeline_of_large_heads(shape, split_count, gpu)
    programs = split_count * shape.kv_heads
    if not gpu.has_large_smem:
        return Pipeline(block=64, warps=4, stages=2)
    if programs > 8 * gpu.multiprocessors:
        block = 128 if shape.head_size <= 64 and not in_fp8 else 64
        return Pipeline(block, warps=1 if in_fp8 else 4, stages=2)
    if programs < 2.5 * gpu.multiprocessors:
        return Pipeline(block=128, warps=4, stages=2 if in_fp8 else 3, prefetch=256)
    if in_fp8:
        return Pipeline(block=128, warps=8, stages=3, prefetch=256)
    return Pipeline(block=64, warps=4, stages=4)


FASTEST = PipelineRules(tile_pipeline, split_pipeline, fits_hopper_attention)


def _tile_pipeline_of_large_heads(shape: HeadShape, in_fp8: bool, gpu: Gpu) -> Pipeline:
    """Shared memory holds the tile's queries, and each stage's keys and values."""
    if shape.element_size != 2:
        block, stages = (32, 2) if shape.head_size <= 128 else (16, 1)
        return Pipeline(block, warps=4, stages=stages)
    block = 32 if shape.head_size <= 256 else 16
    if not gpu.is_hopper:
        return Pipeline(block, warps=8, stages=2 if gpu.has_large_smem else 1)
    return Pipeline(block if in_fp8 else 2 * block, warps=8, stages=2)  # FP8 takes more registers.


def smallest_block(shape: HeadShape) -> int:
    """No pipeline takes fewer keys a turn: 64, or for large heads, the bytes of 64 usual ones."""
    return int(min(max(2**14 // (next_power_of_2(shape.head_size) * shape.element_size), 16), 64))


def _split_pipeline_of_large_heads(shape: HeadShape, split_count: int, gpu: Gpu) -> Pipeline:
    block = smallest_block(shape)
    if shape.element_size != 2 or not gpu.has_large_smem:
        return Pipeline(block, warps=4, stages=2 if shape.head_size <= 256 else 1)
    if split_count * shape.kv_heads < 2.5 * gpu.multiprocessors:
        return Pipeline(2 * block, warps=4 if shape.head_size <= 256 else 8, stages=3)
    return Pipeline(block, warps=4, stages=4)
