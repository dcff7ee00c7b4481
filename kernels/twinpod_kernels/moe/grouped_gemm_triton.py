"""Experts for many tokens (fused MoE): two grouped GEMMs over each expert's list, and a sum.

On Hopper, busy FP8 experts multiply in FP8, with a dynamic scale for each row of activations.
"""

from collections.abc import Callable
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinpod_kernels.launch_triton import await_inputs, current_gpu, launch
from twinpod_kernels.linear.epilogue import Epilogue
from twinpod_kernels.linear.epilogue_triton import left_column, sink_for
from twinpod_kernels.linear.reference import Weights
from twinpod_kernels.linear.small_gemm_triton import accumulate
from twinpod_kernels.linear.tiling import ExpertProduct, Tile, experts_tile
from twinpod_kernels.moe.expert_runs_triton import find_run
from twinpod_kernels.moe.mxfp4_gemm_gluon import mxfp4_gemm
from twinpod_kernels.moe.reference import Experts
from twinpod_kernels.moe.routing_triton import ExpertLists, route
from twinpod_kernels.quantization.dequantize_triton import (
    MatrixOperand,
    as_operand,
    dequantize_tile,
    quantize_tokens,
    row_scales,
)
from twinpod_kernels.quantization.reference import FP8


def mix_by_expert(
    x: Tensor,
    logits: Tensor,
    experts: Experts,
    stream: Tensor,
    tiling: Callable[..., tuple[Tile, ExpertProduct]] = experts_tile,
) -> None:
    (tokens, width), held, gpu = x.shape, experts.routing.held, current_gpu()
    expert_count = len(held) if held else logits.shape[1]
    counts = _assignment_counts(expert_count, x.device)
    lists = counts.new_empty(tokens, expert_count)
    routes = route(logits, experts.routing, ExpertLists(counts, lists))
    routing_weights = routes.weights

    def multiply(rows: Tensor, weights: Weights, epilogue: Epilogue | None) -> Tensor:
        matrices = weights.matrix
        if not isinstance(matrices, Tensor) and matrices.order is not None:
            own = routes.experts - held.start if held else routes.experts
            rows = matrices.order.gather(rows, own.view(len(rows), -1))
            matrices = matrices.as_held
        outputs, inputs = matrices.shape[0] // expert_count, matrices.shape[1]
        assignments = routing_weights.numel()
        tile, product = tiling(routes.experts, logits.shape[1], matrices, x.dtype, gpu)
        sink = sink_for(epilogue, x.new_empty(assignments, 0), outputs)
        # An expert with assignments can leave its last tile partly empty.
        most_tiles = min(assignments // tile.tokens + expert_count, assignments)
        programs = most_tiles * triton.cdiv(outputs, tile.outputs)
        arguments = (
            *(as_operand(matrices), weights.bias, counts, lists),
            *(sink.target, sink.store, sink.span),
            *(assignments // len(rows), expert_count, len(counts), outputs, inputs),
            *(tile.tokens, tile.outputs, tile.inputs),
        )
        if product == "mxfp4":
            mxfp4_gemm(programs, rows, arguments, tile)
        else:
            rounded = quantize_tokens(rows, None) if product == "fp8" else None
            activations = (rounded.codes.view(FP8), rounded.scales) if rounded else (rows, None)
            options = {"num_warps": tile.warps, "num_stages": tile.stages}
            launch(_grouped_gemm, (programs,), *activations, *arguments, **options)
        return sink.out

    results = multiply(multiply(x, experts.gate_up, experts.gate), experts.down, None)
    block = 1024
    grid = (tokens, triton.cdiv(width, block))
    sizes = experts.routing.per_token, held is not None, len(counts), width, block
    launch(_combine, grid, results, routing_weights, stream, counts, *sizes)


@cache
def _assignment_counts(expert_count: int, device: torch.device) -> Tensor:
    """A counter for each expert. `_combine` resets them to zero, so all layers share them."""
    return torch.zeros(triton.next_power_of_2(expert_count), dtype=torch.int32, device=device)


@triton.jit
def _grouped_gemm(
    x: tl.tensor,
    x_scales: "tl.tensor | None",
    matrices: MatrixOperand,
    bias: "tl.tensor | None",
    counts: tl.tensor,
    lists: tl.tensor,
    target: "tl.tensor | tl.tuple",
    STORE: tl.constexpr,
    SPAN: tl.constexpr,
    ASSIGNMENTS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    """One program computes some pairs of output columns for a run of one expert's list."""
    BLOCKS: tl.constexpr = triton.cdiv(OUTPUTS, BLOCK_OUTPUTS)
    await_inputs()
    expert, block, first, count = find_run(
        counts, tl.arange(0, BLOCK_EXPERTS), BLOCK_TOKENS, BLOCKS
    )
    if expert >= EXPERTS:
        return
    places = first + tl.arange(0, BLOCK_TOKENS)
    assignments = tl.load(lists + tl.minimum(places, count - 1) * EXPERTS + expert)
    assignments = assignments.to(tl.int64)[:, None]

    lanes = block * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)  # left, right, left, right...
    outputs = tl.minimum(left_column(lanes // 2, SPAN) + lanes % 2 * SPAN, OUTPUTS - 1)
    starts = assignments // ASSIGNMENTS_PER_ROW * INPUTS
    vectors = x + starts
    rows = expert.to(tl.int64) * OUTPUTS + outputs
    if matrices.IS_FP4:  # As the left operand, weights go from registers to the tensor cores.
        # AMD's compiler transposes no pointers.
        vectors = x + tl.trans(starts) if tl.target_info.is_hip() else tl.trans(vectors)
        total = accumulate(matrices, rows[:, None], vectors, 0, INPUTS, BLOCK_INPUTS, 1, 0)
        total = tl.trans(total)
    elif x_scales is not None:
        total = _multiply_fp8(vectors, matrices, rows, INPUTS, BLOCK_INPUTS)
        total *= tl.load(x_scales + assignments // ASSIGNMENTS_PER_ROW)
    else:
        total = _multiply(vectors, matrices, rows, INPUTS, BLOCK_INPUTS)
    if bias is not None:
        total += tl.load(bias + rows)[None, :]

    PAIRS: tl.constexpr = BLOCK_OUTPUTS // 2
    left, right = tl.split(tl.reshape(total, (BLOCK_TOKENS, PAIRS, 2)))
    columns = left_column(block * PAIRS + tl.arange(0, PAIRS), SPAN)[None, :]
    STORE(target, assignments, places[:, None] < count, columns, left, right, OUTPUTS, SPAN)


@triton.jit
def _multiply(
    vectors: tl.tensor,
    matrices: MatrixOperand,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Give [tokens, rows], for pointers to the tokens' vectors, [tokens, 1]."""
    inputs, offsets = tl.arange(0, BLOCK), tl.arange(0, BLOCK // matrices.PACKING)
    vectors += inputs[None, :]
    STRIDE: tl.constexpr = INPUTS // matrices.PACKING
    cells = matrices.cells + rows[None, :] * STRIDE + offsets[:, None]
    EVEN: tl.constexpr = INPUTS % BLOCK == 0
    total = tl.zeros((vectors.shape[0], rows.shape[0]), tl.float32)
    for start in range(0, INPUTS, BLOCK):
        first = start // matrices.PACKING
        values = tl.load(vectors + start, ((start + inputs < INPUTS) | EVEN)[None, :], 0.0)
        weights = tl.load(cells + first, ((first + offsets < STRIDE) | EVEN)[:, None], 0)
        if matrices.scales is not None:
            weights = tl.trans(weights)
            weights = tl.trans(
                dequantize_tile(matrices, weights, rows[:, None], start, values.dtype)
            )
        total = tl.dot(values, weights, total, input_precision="ieee")
    return total * row_scales(matrices, rows[None, :])


@triton.jit
def _multiply_fp8(
    vectors: tl.tensor,
    matrices: MatrixOperand,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The same with both sides in FP8. Where weights have blocks, each turn is one.

    They are then the left operand, of which a thread has few rows, and so few scales.
    """
    inputs, rows = tl.arange(0, BLOCK)[None, :], rows[:, None]
    vectors += inputs
    cells = matrices.cells.to(vectors.dtype.scalar) + rows * INPUTS + inputs
    if matrices.GROUPS > 1:
        total = tl.zeros((rows.shape[0], vectors.shape[0]), tl.float32)
        for turn in range(matrices.GROUPS):
            scales = tl.load(matrices.scales + rows * matrices.GROUPS + turn)
            values, weights = tl.load(vectors + turn * BLOCK), tl.load(cells + turn * BLOCK)
            total += tl.dot(weights, tl.trans(values)) * scales
        total = tl.trans(total)
    else:
        total = tl.zeros((vectors.shape[0], rows.shape[0]), tl.float32)
        for start in range(0, INPUTS, BLOCK):
            total = tl.dot(tl.load(vectors + start), tl.trans(tl.load(cells + start)), total)
        total *= row_scales(matrices, tl.trans(rows))
    return total


@triton.jit
def _combine(
    results: tl.tensor,
    routing_weights: tl.tensor,
    stream: tl.tensor,
    counts: tl.tensor,
    TOP_K: tl.constexpr,
    HOLDS_SOME: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program adds the weighted sum of one token's results to some columns of the stream."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    await_inputs()
    total = tl.load(stream + token * WIDTH + columns, inside).to(tl.float32)
    for pick in tl.static_range(TOP_K):
        assignment = token * TOP_K + pick
        weight = tl.load(routing_weights + assignment)
        computed = columns < tl.where(weight == 0, 0, WIDTH) if HOLDS_SOME else inside
        total += weight * tl.load(results + assignment * WIDTH + columns, computed, 0.0)
    tl.store(stream + token * WIDTH + columns, total, inside)
    tl.store(counts + tl.arange(0, BLOCK_EXPERTS), 0, token == 0)
