"""Dequantizes weights in registers, for the GEMMs, and quantizes activations to FP8.

A GEMM reads plain and quantized matrices alike: it loads a tile's cells, has `dequantize_tile` make
weights of them, and multiplies its sums by `row_scales`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinpod_kernels.launch_triton import await_inputs, launch
from twinpod_kernels.norm import Norm
from twinpod_kernels.quantization import reference
from twinpod_kernels.quantization.reference import Quantized

FP8_LIMIT = tl.constexpr(reference.FP8_LIMIT)
LEAST_SCALE = tl.constexpr(reference.LEAST_SCALE)


class MatrixOperand(NamedTuple):
    """A weight matrix, plain or quantized, as one argument of a kernel."""

    cells: tl.tensor  # [outputs, inputs / PACKING] the weights, or their codes
    scales: "tl.tensor | None"
    zeros: "tl.tensor | None"
    global_scales: "tl.tensor | None"  # NVFP4's
    codebook: "tl.tensor | None"  # NF4's
    INTEGER_BITS: tl.constexpr  # 0 unless the weights are integers
    IS_FP4: tl.constexpr
    PACKING: tl.constexpr  # the weights in a cell
    GROUP: tl.constexpr  # the adjacent inputs that share a scale
    GROUPS: tl.constexpr  # in a row


def as_operand(matrix: Tensor | Quantized) -> MatrixOperand:
    if isinstance(matrix, Tensor):
        return MatrixOperand(matrix, *[None] * 4, *map(tl.constexpr, (0, False, 1, 0, 1)))
    assert matrix.order is None  # The caller gathers the activations.
    bits = reference.BITS[matrix.scheme] if matrix.scheme.startswith("int") else 0
    sizes = bits, matrix.is_fp4, matrix.packing, matrix.group, matrix.scales.shape[1]
    tensors = matrix.codes, matrix.scales, matrix.zeros, matrix.global_scales, matrix.codebook
    return MatrixOperand(*tensors, *map(tl.constexpr, sizes))


def dequantize(matrix: Quantized, dtype: torch.dtype) -> Tensor:
    """Write the whole matrix out in `dtype`, for cuBLAS."""
    (outputs, inputs), rows, block = matrix.shape, 8, 512
    out = matrix.scales.new_empty(matrix.shape, dtype=dtype)
    grid = triton.cdiv(outputs, rows), triton.cdiv(inputs, block)
    launch(_dequantize, grid, as_operand(matrix), out, outputs, inputs, rows, block)
    return out


def quantize_tokens(x: Tensor, norm: Norm | None) -> Quantized:
    """An RMSNorm and then `reference.quantize_tokens`, in one pass."""
    tokens, width = x.shape
    codes, scales = (
        x.new_empty(x.shape, dtype=torch.uint8),
        x.new_empty(tokens, 1, dtype=torch.float32),
    )
    block = triton.next_power_of_2(width)
    warps = min(max(block // 1024, 1), 16)
    fused = None if norm is None else (norm.weight, norm.epsilon)
    launch(_quantize_tokens, (tokens,), x, fused, codes, scales, width, block, num_warps=warps)
    return Quantized("fp8", codes, scales, None, width)


@triton.jit
def dequantize_tile(
    matrix: MatrixOperand, cells: tl.tensor, rows: tl.tensor, start: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Give the weights of some `rows`, [rows, 1], from the input `start` on, in DTYPE.

    A row's only scale is left to the caller, who can apply it to a sum and not to each weight.
    """
    if matrix.scales is None:
        weights = cells
    else:
        ROWS: tl.constexpr = cells.shape[0]
        BLOCK: tl.constexpr = cells.shape[1] * matrix.PACKING
        GROUP: tl.constexpr = BLOCK if matrix.GROUPS == 1 else min(matrix.GROUP, BLOCK)
        groups = start // matrix.GROUP + tl.arange(0, BLOCK // GROUP)
        places = rows * matrix.GROUPS + tl.minimum(groups, matrix.GROUPS - 1)[None, :]
        if matrix.IS_FP4:
            weights = tl.reshape(_from_fp4(cells, DTYPE), (ROWS, BLOCK // GROUP, GROUP))
            weights *= load_scales(matrix, places).to(DTYPE)[:, :, None]
        elif matrix.INTEGER_BITS:
            weights = tl.reshape(
                _biased_floats(cells, matrix.INTEGER_BITS), (ROWS, BLOCK // GROUP, GROUP)
            )
            zeros = tl.full((1, 1, 1), 1.5 * 2**matrix.INTEGER_BITS, tl.float32)
            if matrix.zeros is not None:
                zeros = tl.load(matrix.zeros + places).to(tl.float32)[:, :, None]
                zeros += 2**matrix.INTEGER_BITS
            if matrix.GROUPS == 1:
                weights -= zeros
            else:
                scales = load_scales(matrix, places)[:, :, None]
                weights = weights * scales - zeros * scales
        else:
            values = from_fp8(cells) if matrix.codebook is None else look_up(matrix, cells)
            weights = tl.reshape(values, (ROWS, BLOCK // GROUP, GROUP))
            if matrix.GROUPS > 1:
                weights *= tl.load(matrix.scales + places)[:, :, None]
        weights = tl.reshape(weights, (ROWS, BLOCK))
    return weights.to(DTYPE)


@triton.jit
def row_scales(matrix: MatrixOperand, rows: tl.tensor) -> tl.tensor:
    """Give the per-channel scales that `dequantize_tile` leaves out, or 1 if there are none."""
    if matrix.IS_FP4:
        scales = 1.0 if matrix.global_scales is None else tl.load(matrix.global_scales + rows)
    else:
        HAS_ONE: tl.constexpr = matrix.scales is not None and matrix.GROUPS == 1
        scales = load_scales(matrix, rows) if HAS_ONE else 1.0
    return scales


@triton.jit
def load_scales(matrix: MatrixOperand, places: tl.tensor) -> tl.tensor:
    """Give some groups' scales in float32, without any global scale."""
    scales = tl.load(matrix.scales + places)
    if matrix.global_scales is not None:
        scales = from_fp8(scales)
    elif matrix.IS_FP4:
        scales = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return scales.to(tl.float32)


@triton.jit
def look_up(matrix: MatrixOperand, cells: tl.tensor) -> tl.tensor:
    """Give the codebook's values for the two codes in each cell's low byte.

    A gather by `tl.load` would get a layout of its own, and send the tile through shared memory.
    """
    octets = cells.to(tl.int32)
    codes = tl.interleave(octets, octets >> 4) & 15
    if tl.target_info.cuda_capability_geq(8, 0):
        places = [matrix.codebook + codes]
        values = tl.inline_asm_elementwise(
            "ld.global.nc.b32 $0, [$1];", "=r,l", places, tl.float32, is_pure=True, pack=1
        )
    else:
        values = tl.zeros(codes.shape, tl.float32)
        for code in tl.static_range(16):
            values = tl.where(codes == code, tl.load(matrix.codebook + code), values)
    return values


@triton.jit
def _from_fp4(cells: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Put each code's exponent and mantissa around a wider float's point, and undo its bias.

    A byte's two codes are moved together, in the halves of a word. FP4 times its scale is exact in
    16 bits, so all the arithmetic is on pairs.
    """
    pairs = cells.to(tl.uint32) * 0x1001 & 0x000F000F
    if tl.bfloat16 == DTYPE:
        pairs = pairs * (2**6 + 2**12) & 0x81C081C0
        tiny = tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
        values = tiny.to(tl.bfloat16, bitcast=True) * tl.full((), 2.0**126, tl.bfloat16)
    else:
        pairs = (pairs << 9 | pairs << 12) & 0x8E008E00
        tiny = tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
        values = tiny.to(tl.float16, bitcast=True) * tl.full((), 2.0**14, tl.float16)
    return values.to(DTYPE)


@triton.jit
def _biased_floats(cells: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Give each code plus 2 ** BITS, by making it a float's mantissa. A conversion is slower."""
    mantissas = cells.to(tl.int32) << 15
    if BITS == 4:
        mantissas = tl.interleave(mantissas << 4, mantissas) & (15 << 19)
    return (mantissas | (127 + BITS) * 2**23).to(tl.float32, bitcast=True)


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """From uint8 to float16. Ampere has no instruction for it."""
    if tl.target_info.cuda_capability_geq(8, 9):
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        octets = codes.to(tl.int16)
        values = ((octets >> 7 << 15) | (octets & 127) << 7).to(tl.float16, bitcast=True) * 256
    return values


@triton.jit
def to_fp8(values: tl.tensor) -> tl.tensor:
    """From float32 to uint8, rounding to the nearest, and on a tie to the even."""
    if tl.target_info.cuda_capability_geq(8, 9):
        codes = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        # With FP8's exponent in its own, a float's highest 7 bits after the sign are the code.
        bits = (tl.minimum(tl.abs(values), FP8_LIMIT) * 2.0**-120).to(tl.int32, bitcast=True)
        rounded = (bits + (1 << 19) - 1 + (bits >> 20 & 1)) >> 20
        codes = tl.where(values < 0, rounded | 128, rounded).to(tl.uint8)
    return codes


@triton.jit
def _dequantize(
    matrix: MatrixOperand,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program dequantizes one tile."""
    STRIDE: tl.constexpr = INPUTS // matrix.PACKING
    rows = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), OUTPUTS - 1)
    rows, start = rows.to(tl.int64)[:, None], tl.program_id(1) * BLOCK
    places = start // matrix.PACKING + tl.arange(0, BLOCK // matrix.PACKING)[None, :]
    cells = tl.load(matrix.cells + rows * STRIDE + places, places < STRIDE, 0)
    weights = dequantize_tile(matrix, cells, rows, start, tl.float32) * row_scales(matrix, rows)
    await_inputs()
    inputs = start + tl.arange(0, BLOCK)[None, :]
    tl.store(out + rows * INPUTS + inputs, weights, inputs < INPUTS)


@triton.jit
def _quantize_tokens(
    x: tl.tensor,
    norm: "tl.tuple | None",
    codes: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes one token."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    await_inputs()
    values = tl.load(x + token * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    if norm is not None:
        values *= tl.rsqrt(tl.sum(values * values) / WIDTH + norm[1])
        values *= tl.load(norm[0] + columns, columns < WIDTH, 0.0)
    scale = tl.maximum(tl.max(tl.abs(values)) / FP8_LIMIT, LEAST_SCALE)
    tl.store(scales + token, scale)
    tl.store(codes + token * WIDTH + columns, to_fp8(values / scale), columns < WIDTH)
