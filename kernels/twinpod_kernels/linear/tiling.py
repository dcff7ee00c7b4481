"""Tile sizes for the GEMV and the GEMMs. They come from rules, so nothing is autotuned."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from twinpod_kernels.launch_triton import Gpu
from twinpod_kernels.linear.epilogue import Epilogue, Gate, Gelu, RopeAndCache, needs_whole_heads
from twinpod_kernels.quantization.reference import Quantized

SMALL_GEMM_MOST_TOKENS = 64  # past this, cuBLAS is faster
_QUANTIZED_MOST_TOKENS = 256  # past this, it is faster to dequantize the matrix for cuBLAS
_FP8_TURN = 128  # the inputs in one turn of a product in FP8, and so in a block that it can scale
_HOPPER_SHAPES = (128, 256), (128, 128), (64, 128), (64, 64)  # tokens and outputs


@dataclass(frozen=True, slots=True, kw_only=True)
class Tile:
    """The block of a matrix product that one program computes, and its launch settings."""

    tokens: int  # M
    outputs: int  # N
    inputs: int  # K, for one turn of the inner loop
    split_k: int = 1  # the programs that each sum over a range of one tile's inputs
    warps: int = 4
    stages: int = 1
    prefetch: int = 0  # weights of each row that are read into L2 while the previous kernel runs
    rounds: bool = False  # whether the epilogue gets the product as it would be stored


# How the experts multiply: in the usual kernel, in that for MXFP4, or with both sides in FP8.
ExpertProduct = Literal["usual", "mxfp4", "fp8"]

_WARP_GEMV = Tile(tokens=1, outputs=8, inputs=256, warps=1)
# Several programs share a multiprocessor, so that some decode while others multiply. That and long
# turns gain more than a third stage does.
_MXFP4_TILES = {
    16: Tile(tokens=16, outputs=128, inputs=256, stages=2),
    32: Tile(tokens=32, outputs=128, inputs=256, stages=2),
    64: Tile(tokens=64, outputs=128, inputs=128, stages=2),
    128: Tile(tokens=128, outputs=128, inputs=128, stages=2),
}


@cache
def small_gemm_tile(
    tokens: int, outputs: int, inputs: int, element_size: int, gpu: Gpu
) -> Tile | None:
    """The tile for unquantized weights. One of a single token means the GEMV, and None cuBLAS."""
    if tokens > SMALL_GEMM_MOST_TOKENS:
        return None
    if tokens == 1:
        return _gemv_tile(outputs, inputs)
    # Too few programs cannot keep the memory busy, so long rows take split-K.
    room = gpu.multiprocessors // cdiv(outputs, 64)
    split_k = 1 if inputs < 2048 or room < 2 else 2 if room < 4 else 4
    tile = Tile(
        tokens=max(next_power_of_2(tokens), 16),
        outputs=128 if outputs >= 128 * gpu.multiprocessors else 64,
        inputs=256 // element_size,
        split_k=split_k,
        stages=4 if split_k == 1 else 6,
        prefetch=256 if split_k == 1 else 512,
    )
    return fitted(tile, element_size, gpu)


def quantized_gemm_tile(tokens: int, matrix: Quantized, element_size: int, gpu: Gpu) -> Tile | None:
    """`small_gemm_tile` for quantized weights.

    cuBLAS needs a dequantized copy written and read again, so the small GEMM wins for more tokens.
    """
    outputs, inputs = matrix.shape
    if tokens == 1 and _is_whole_words(matrix):
        return _quantized_gemv_tile(outputs, matrix, gpu)
    if tokens <= _QUANTIZED_MOST_TOKENS:
        tokens = min(max(tokens, 2), SMALL_GEMM_MOST_TOKENS)
    tile = small_gemm_tile(tokens, outputs, inputs, element_size, gpu)
    if tile is None:
        return None
    # A program dequantizes and multiplies in turn, so a multiprocessor needs several to stay busy.
    if tile.split_k > 1:
        tile = replace(tile, inputs=2 * tile.inputs, split_k=4, stages=3)
    elif inputs >= 2048 and outputs < 64 * gpu.multiprocessors:
        tile = replace(tile, outputs=32, split_k=4, warps=2, prefetch=512)
    return fitted(replace(tile, outputs=min(tile.outputs, 64)), element_size, gpu)


def _gemv_tile(outputs: int, inputs: int) -> Tile:
    if inputs >= 4096:
        return Tile(tokens=1, outputs=4, inputs=2048 if outputs > inputs else 4096, warps=8)
    if inputs > 1024 and outputs * inputs > 2**22:  # Short turns leave few lanes past a row's end.
        return Tile(tokens=1, outputs=4, inputs=1024, warps=4)
    width = next_power_of_2(inputs)  # The kernel takes microseconds, so it loads whole rows.
    rows = min(max(8192 // width, 8), 32)
    return Tile(tokens=1, outputs=rows, inputs=width, warps=max(width // 256, 4))


def _is_whole_words(matrix: Quantized) -> bool:
    """The GEMV reads codes in words of 32 bits, and inputs in their own order."""
    return matrix.shape[1] % 8 == matrix.group % 8 == 0 and matrix.order is None


def _quantized_gemv_tile(outputs: int, matrix: Quantized, gpu: Gpu) -> Tile:
    inputs = matrix.shape[1]
    if matrix.is_fp4 and outputs >= 64 * gpu.multiprocessors:
        rows, width = 8, 1024  # Decoding is most of the work, so few lanes may be past a row's end.
    elif outputs >= 128 * gpu.multiprocessors:
        rows, width = 4 * matrix.packing, 4096
    else:
        rows = 8 // matrix.packing
        # Many programs are made narrower, so that all are resident at once.
        width = 2048 if outputs <= 8 * rows * gpu.multiprocessors else 1024
    width = min(width, next_power_of_2(inputs))
    warps = min(cdiv(width, 512 * matrix.packing), 4)  # 16 bytes for each thread
    return Tile(tokens=1, outputs=rows, inputs=width, warps=warps)


def hopper_gemm_tile(
    tokens: int, matrix: Tensor | Quantized, epilogue: Epilogue | None, element_size: int, gpu: Gpu
) -> Tile | None:
    """The tile for `hopper_gemm`, or None where another kernel is faster.

    With 16-bit weights it gains on cuBLAS only what the epilogue would cost in a pass of its own.
    """
    outputs, inputs = matrix.shape
    if (
        tokens <= SMALL_GEMM_MOST_TOKENS
        or not gpu.is_hopper
        or element_size != 2
        or (outputs | inputs) % 16
    ):
        return None
    head_size = epilogue.cache.geometry.head_size if isinstance(epilogue, RopeAndCache) else 0
    if head_size.bit_count() > 1:  # A tile is a power of two of columns.
        return None
    activates = isinstance(epilogue, Gate | Gelu)
    if isinstance(matrix, Quantized):
        element_size, pays = 1, _multiplies_in_fp8(matrix)
    elif inputs <= 2048:  # With several heads in a tile, Triton stores one element at a time.
        pays = activates or head_size >= 128
    else:  # A second wave of programs takes as long as the first, and pays only if mostly full.
        waves = cdiv(tokens, 128) * cdiv(outputs, 256) / gpu.multiprocessors
        pays = activates and tokens <= 256 and not 1 < waves < 1.6
    has_blocks = isinstance(matrix, Quantized) and matrix.group < inputs
    tile = largest_hopper_tile(tokens, outputs, element_size, head_size > 0 or has_blocks, gpu)
    if has_blocks:  # A block's product needs registers beside the sum.
        tile = replace(tile, warps=tile.tokens // 16, stages=4)
    cuts_heads = needs_whole_heads(epilogue) and tile.outputs < head_size
    return tile if pays and not cuts_heads else None


def _multiplies_in_fp8(matrix: Quantized) -> bool:
    return matrix.scheme == "fp8" and matrix.group in (_FP8_TURN, matrix.shape[1])


@cache
def largest_hopper_tile(
    tokens: int, outputs: int, element_size: int, is_heavy: bool, gpu: Gpu
) -> Tile:
    """The largest shape that keeps most multiprocessors busy.

    With rope or block scales it `is_heavy`, and has too few registers for the first shape. All
    steps of over 1,024 tokens get the same tile, so the warm-up has compiled it.
    """
    for height, width in _HOPPER_SHAPES[is_heavy:]:
        programs = cdiv(tokens, height) * cdiv(outputs, width)
        if programs >= 0.7 * gpu.multiprocessors or tokens > 1024:
            break
    tile = Tile(tokens=height, outputs=width, inputs=128 // element_size)
    if width < 256 and (programs > gpu.multiprocessors or tokens > 1024):
        return replace(tile, stages=3 if height == 128 else 4)  # Two share a multiprocessor.
    return replace(tile, warps=height // 16, stages=min(1536 // (height + width), 8))


def expert_gemv_tiles(
    tokens: int,
    experts: int,
    per_token: int,
    gate_up: Tensor | Quantized,
    down: Tensor | Quantized,
    gpu: Gpu,
) -> tuple[Tile, Tile] | None:
    """The tiles for the experts' two GEMVs, or None if tokens would often read the same expert."""
    if tokens > 1 and 8 * tokens * per_token > experts:
        return None

    def tile(stack: Tensor | Quantized) -> Tile | None:
        outputs, inputs = stack.shape[0] // experts * per_token, stack.shape[1]
        if isinstance(stack, Tensor):
            is_short = inputs <= 1024  # One warp then needs no shared memory to sum a row.
            return _WARP_GEMV if is_short else _gemv_tile(outputs, inputs)
        return _quantized_gemv_tile(outputs, stack, gpu) if _is_whole_words(stack) else None

    first, second = tile(gate_up), tile(down)
    return (first, second) if first and second else None


@cache
def grouped_gemm_tile(assignments: int, experts: int, element_size: int, gpu: Gpu) -> Tile:
    """The experts' tile. It has enough tokens that a busy expert usually reads its weights once."""
    tokens = min(max(next_power_of_2(cdiv(3 * assignments, 2 * experts)), 16), 128)
    outputs = max(2 * tokens, 64) if gpu.has_large_smem and element_size == 2 else 64
    tile = Tile(
        tokens=tokens,
        outputs=outputs,
        inputs=(32768 if gpu.has_large_smem else 16384) // max(outputs, 2 * tokens) // element_size,
        warps=8 if tokens == 128 else 4,
        stages=4,
    )
    return fitted(tile, element_size, gpu)


def experts_tile(
    routes: Tensor, experts: int, matrices: Tensor | Quantized, dtype: torch.dtype, gpu: Gpu
) -> tuple[Tile, ExpertProduct]:
    """The tile for [tokens, k] routes, and the kind of product.

    Activations are not rounded to FP8 while reading the weights takes longer than multiplying.
    """
    usual = grouped_gemm_tile(routes.numel(), experts, dtype.itemsize, gpu)
    if not gpu.is_hopper or dtype.itemsize != 2:
        return usual, "usual"
    inputs = matrices.shape[1]
    if isinstance(matrices, Tensor):  # Short rows need short turns to fill the pipeline.
        return replace(usual, inputs=min(usual.inputs, 128)) if inputs < 1024 else usual, "usual"
    if matrices.scheme == "mxfp4" and dtype == torch.bfloat16 and inputs % 64 == 0:
        is_light = routes.numel() <= 28 * experts  # Few experts then need a second run.
        return _MXFP4_TILES[min(usual.tokens, 32) if is_light else usual.tokens], "mxfp4"
    if (
        _multiplies_in_fp8(matrices)
        and inputs % _FP8_TURN == 0
        and len(routes) > SMALL_GEMM_MOST_TOKENS
        and usual.tokens >= 64
    ):
        has_blocks = matrices.group < inputs
        return replace(usual, outputs=128 if has_blocks else usual.outputs, inputs=_FP8_TURN), "fp8"
    return _fp4_experts_tile(usual.tokens) if matrices.is_fp4 else usual, "usual"


def _fp4_experts_tile(tokens: int) -> Tile:
    """Small, so that some of a multiprocessor's programs dequantize while others multiply."""
    inputs = 128 if tokens < 64 else 64
    return Tile(tokens=tokens, outputs=128, inputs=inputs, stages=4 if tokens == 64 else 3)


def fitted(tile: Tile, element_size: int, gpu: Gpu) -> Tile:
    """Drop the stages that the card's shared memory has no room for."""
    stage_bytes = (tile.tokens + tile.outputs) * tile.inputs * element_size
    return replace(tile, stages=min(tile.stages, gpu.shared_bytes // stage_bytes))
