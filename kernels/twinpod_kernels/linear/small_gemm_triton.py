"""GEMM for a few tokens, with split-K, and with dequantizing and the epilogue fused in.

For one token it runs the GEMV, which also fuses the norm. Its time is the time to read the weights,
so it starts on them while the previous kernel still runs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinpod_kernels.launch_triton import (
    arrival_counters,
    arrives_last,
    await_inputs,
    launch,
    prefetch,
)
from twinpod_kernels.linear.epilogue import Epilogue
from twinpod_kernels.linear.epilogue_triton import left_column, sink_for
from twinpod_kernels.linear.gemv_triton import gemv
from twinpod_kernels.linear.reference import Weights
from twinpod_kernels.linear.tiling import Tile
from twinpod_kernels.norm import Norm
from twinpod_kernels.quantization.dequantize_triton import (
    MatrixOperand,
    as_operand,
    dequantize_tile,
    row_scales,
)


def small_gemm(
    x: Tensor, weights: Weights, norm: Norm | None, epilogue: Epilogue | None, tile: Tile
) -> Tensor:
    outputs, inputs = weights.matrix.shape
    sink = sink_for(epilogue, x, outputs)
    grid = (triton.cdiv(outputs, tile.outputs) * triton.cdiv(len(x), tile.tokens), tile.split_k)
    partials = None
    if tile.split_k > 1:
        partials = x.new_empty(*grid, tile.outputs, tile.tokens, dtype=torch.float32)
    launch(
        _small_gemm,
        grid,
        x,
        len(x),
        as_operand(weights.matrix),
        weights.bias,
        None if norm is None else (norm.weight, norm.epsilon),
        partials,
        arrival_counters(x.device),
        sink.target,
        STORE=sink.store,
        SPAN=sink.span,
        OUTPUTS=outputs,
        INPUTS=inputs,
        BLOCK_TOKENS=tile.tokens,
        BLOCK_OUTPUTS=tile.outputs,
        BLOCK_INPUTS=tile.inputs,
        SPLIT_K=tile.split_k,
        PREFETCH=tile.prefetch,
        ROUNDS=tile.rounds,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return sink.out


@triton.jit(do_not_specialize=["token_count"])
def _small_gemm(
    x: tl.tensor,
    token_count: tl.tensor,
    matrix: MatrixOperand,
    bias: "tl.tensor | None",
    norm: "tl.tuple | None",
    partials: "tl.tensor | None",
    counters: tl.tensor,
    target: "tl.tensor | tl.tuple",
    STORE: tl.constexpr,
    SPAN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    SPLIT_K: tl.constexpr,
    PREFETCH: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    """One program computes a few pairs of output columns for a run of tokens, over its split of the
    inputs. The last program of a tile to finish sums the splits and runs the epilogue.

    Programs that read the same weights are neighbours, so that all but one find them in L2.
    """
    tile, split = tl.program_id(0), tl.program_id(1)
    runs = 1 if BLOCK_TOKENS == 1 else tl.cdiv(token_count, BLOCK_TOKENS)
    block = tile // runs
    lanes = block * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)  # left, right, left, right...
    outputs = tl.minimum(left_column(lanes // 2, SPAN) + lanes % 2 * SPAN, OUTPUTS - 1)
    rows = outputs[:, None].to(tl.int64)
    tokens = tile % runs * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    if BLOCK_TOKENS > 64:  # Only such tiles take steps whose offsets can pass 32 bits.
        tokens = tokens.to(tl.int64)

    if BLOCK_TOKENS == 1:
        total = gemv(matrix, rows, x, norm, INPUTS, BLOCK_INPUTS)
    else:
        vectors = x + tl.minimum(tokens, token_count - 1)[None, :] * INPUTS
        total = accumulate(matrix, rows, vectors, split, INPUTS, BLOCK_INPUTS, SPLIT_K, PREFETCH)

    if partials is not None:
        SIZE: tl.constexpr = BLOCK_OUTPUTS * BLOCK_TOKENS
        places = tl.arange(0, BLOCK_OUTPUTS)[:, None] * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
        sums = partials + tile * SPLIT_K * SIZE + places
        tl.store(sums + split * SIZE, total)
        if not arrives_last(counters + tile, SPLIT_K):
            return
        total = tl.load(sums, cache_modifier=".cg")
        for other in tl.static_range(1, SPLIT_K):
            total += tl.load(sums + other * SIZE, cache_modifier=".cg")

    if bias is not None:
        total += tl.load(bias + outputs)[:, None]
    if ROUNDS:
        total = total.to(x.dtype.element_ty).to(tl.float32)
    PAIRS: tl.constexpr = BLOCK_OUTPUTS // 2
    left, right = tl.split(tl.reshape(tl.trans(total), (BLOCK_TOKENS, PAIRS, 2)))
    columns = left_column(block * PAIRS + tl.arange(0, PAIRS), SPAN)[None, :]
    live = tokens[:, None] < token_count
    STORE(target, tokens[:, None], live, columns, left, right, OUTPUTS, SPAN)


@triton.jit
def accumulate(
    matrix: MatrixOperand,
    rows: tl.tensor,
    vectors: tl.tensor,
    split: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLIT_K: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> tl.tensor:
    """Give one split's sum, [outputs, tokens].

    The weights are the left operand, since tensor cores need more rows there than there are tokens.
    """
    SPLIT_INPUTS: tl.constexpr = triton.cdiv(INPUTS, SPLIT_K * BLOCK) * BLOCK
    EVEN: tl.constexpr = SPLIT_INPUTS * SPLIT_K == INPUTS
    STRIDE: tl.constexpr = INPUTS // matrix.PACKING
    cells = matrix.cells + rows * STRIDE
    if PREFETCH > 0:
        lines = split * (SPLIT_INPUTS // matrix.PACKING) + tl.arange(0, PREFETCH // 64) * 64
        prefetch(cells + tl.minimum(lines, STRIDE - 1)[None, :])
    scales = row_scales(matrix, rows)
    total = tl.zeros((rows.shape[0], vectors.shape[1]), tl.float32)

    await_inputs()
    for start in range(0, SPLIT_INPUTS, BLOCK):
        first = split * SPLIT_INPUTS + start
        inputs = first + tl.arange(0, BLOCK)
        places = first // matrix.PACKING + tl.arange(0, BLOCK // matrix.PACKING)
        codes = tl.load(cells + places[None, :], ((places < STRIDE) | EVEN)[None, :], 0)
        values = tl.load(vectors + inputs[:, None], ((inputs < INPUTS) | EVEN)[:, None], 0.0)
        weights = dequantize_tile(matrix, codes, rows, first, values.dtype)
        total = tl.dot(weights, values, total, input_precision="ieee")
        if matrix.scales is not None:
            total = _finished(total)
    return total * scales


@triton.jit
def _finished(product: tl.tensor) -> tl.tensor:
    """Wait for Hopper's tensor cores, which read dequantized weights from registers as they run.

    Triton would go on, and reuse those registers (triton-lang/triton#9433). Reading the sum waits.
    """
    if tl.target_info.cuda_capability_geq(9, 0):
        product = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [product], tl.float32, is_pure=False, pack=1
        )
    return product
