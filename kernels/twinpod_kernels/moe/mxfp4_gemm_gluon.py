"""The grouped GEMM for MXFP4 experts in bfloat16 on Hopper, in Triton's dialect Gluon.

Decoding the weights takes longer than reading them, so the kernel is written for few instructions.
A thread reads 16 adjacent codes at once, and decodes each two that lie 16 bits apart together. The
tensor cores expect other inputs from that thread, so `_reorder` moves the activations to match.
Triton's interpreter cannot run it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    warpgroup_mma,
    warpgroup_mma_wait,
)

from twinpod_kernels.launch_triton import await_inputs, launch
from twinpod_kernels.linear.epilogue_triton import left_column
from twinpod_kernels.linear.tiling import Tile
from twinpod_kernels.moe.expert_runs_triton import find_run
from twinpod_kernels.quantization.dequantize_triton import MatrixOperand

STRIP = gl.constexpr(64)  # the inputs in one product: 16 for each of the threads that share a row
GROUP = gl.constexpr(32)
# A code's bits go around a bfloat16's point, which makes it 2 ** -126 of its value. Its scale's
# exponent is raised by 62, and the sums are multiplied by the 2 ** 64 that are left.
RAISED, LEFT_OVER = gl.constexpr(62), gl.constexpr(2.0**64)
# Bits 11 and 15 of each half from the first word, and the others from the second.
_SIGNS_BESIDE = gl.constexpr("lop3.b32 $0, $1, $2, 0x88008800, 0xE4;")
_SCALE_PAIR = gl.constexpr("{ .reg .b32 pair; mul.bf16x2 pair, $2, $3; mov.b32 {$0, $1}, pair; }")


def mxfp4_gemm(programs: int, x: Tensor, arguments: tuple[object, ...], tile: Tile) -> None:
    """The `arguments` are those that it shares with `_grouped_gemm`."""
    reordered, strips, block = torch.empty_like(x), x.numel() // STRIP.value, 32
    launch(_reorder, (triton.cdiv(strips, block),), x, reordered, strips, block)
    launch(_mxfp4_gemm, (programs,), reordered, *arguments, tile.stages, num_warps=tile.warps)


@triton.jit(do_not_specialize=["count"])
def _reorder(x: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """One program puts some strips of inputs in the order in which `_decode` gives weights."""
    strips = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    places = strips * STRIP + tl.arange(0, STRIP)[None, :]
    await_inputs()
    cells = tl.load(x + places, strips < count)
    cells = tl.reshape(cells, (BLOCK, 4, 2, 2, 4))  # by thread, word, half of it, and nibble
    cells = tl.reshape(tl.permute(cells, (0, 2, 4, 1, 3)), (BLOCK, STRIP))
    tl.store(out + places, cells, strips < count)


@gluon.jit
def _mxfp4_gemm(
    x: gl.tensor,
    matrices: MatrixOperand,
    bias: "gl.tensor | None",
    counts: gl.tensor,
    lists: gl.tensor,
    target: "gl.tensor | gl.tuple",
    STORE: gl.constexpr,
    SPAN: gl.constexpr,
    ASSIGNMENTS_PER_ROW: gl.constexpr,
    EXPERTS: gl.constexpr,
    BLOCK_EXPERTS: gl.constexpr,
    OUTPUTS: gl.constexpr,
    INPUTS: gl.constexpr,
    TOKENS: gl.constexpr,
    BLOCK_OUTPUTS: gl.constexpr,
    TURN: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """As `_grouped_gemm`. The left and the right columns of the pairs are two products."""
    WARPS: gl.constexpr = gl.num_warps()
    PAIRS: gl.constexpr = BLOCK_OUTPUTS // 2
    LINES: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [WARPS, 1], [1, 0])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, TOKENS, 16])
    experts = gl.arange(0, BLOCK_EXPERTS, gl.BlockedLayout([1], [32], [WARPS], [0]))
    await_inputs()
    expert, block, first, count = find_run(counts, experts, TOKENS, (SPAN + PAIRS - 1) // PAIRS)
    if expert >= EXPERTS:
        return

    places = first + gl.arange(0, TOKENS, gl.SliceLayout(1, LINES))
    assignments = gl.load(lists + gl.minimum(places, count - 1) * EXPERTS + expert)
    assignments = assignments.to(gl.int64)[:, None]
    # Padding reads nothing. Reading one line many times over is slower than reading many lines.
    vectors = x + assignments // ASSIGNMENTS_PER_ROW * INPUTS, places[:, None] < count
    gl.static_assert(2 * SPAN == OUTPUTS)
    lefts = expert * OUTPUTS + block * PAIRS, expert * OUTPUTS + SPAN - 1  # first and last rows
    left, right = _multiply(vectors, matrices, lefts, SPAN, INPUTS, PAIRS, TURN, STAGES, SUMS)

    if bias is not None:
        rows = _rows(lefts, PAIRS, SUMS)
        left += gl.load(bias + rows)
        right += gl.load(bias + rows + SPAN)
    left = gl.convert_layout(left.permute(1, 0), LINES)
    right = gl.convert_layout(right.permute(1, 0), LINES)
    pairs = block * PAIRS + gl.arange(0, PAIRS, gl.SliceLayout(0, LINES))
    columns = left_column(pairs, SPAN)[None, :]
    STORE(target, assignments, places[:, None] < count, columns, left, right, OUTPUTS, SPAN)


@gluon.jit
def _rows(lefts: gl.tuple, PAIRS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Give the left sides' rows, [pairs, 1], from the first and the expert's last."""
    first, last = lefts
    return gl.minimum(first + gl.arange(0, PAIRS, gl.SliceLayout(1, LAYOUT)), last)[:, None]


@gluon.jit
def _multiply(
    vectors: gl.tuple,
    matrices: MatrixOperand,
    lefts: gl.tuple,
    SPAN: gl.constexpr,
    INPUTS: gl.constexpr,
    PAIRS: gl.constexpr,
    TURN: gl.constexpr,
    STAGES: gl.constexpr,
    SUMS: gl.constexpr,
) -> gl.tuple:
    """Give both sides' sums, [pairs, tokens]. Later turns are copied in while one multiplies."""
    TOKENS: gl.constexpr = vectors[0].shape[0]
    WORDS: gl.constexpr = TURN // 16  # of 64 bits
    ROWS: gl.constexpr = gl.BlockedLayout(
        [1, 2], [64 // WORDS, WORDS // 2], [gl.num_warps(), 1], [1, 0]
    )
    CODES: gl.constexpr = gl.DotOperandLayout(0, SUMS, 1)
    HELD: gl.constexpr = gl.SwizzledSharedLayout(4, 16 // WORDS, WORDS // 4, [1, 0])
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=2)
    ring = (
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, TOKENS, TURN], SWIZZLED),
        gl.allocate_shared_memory(gl.uint64, [STAGES, PAIRS, WORDS], HELD),
        gl.allocate_shared_memory(gl.uint64, [STAGES, PAIRS, WORDS], HELD),
    )
    cells = matrices.cells.to(gl.pointer_type(gl.uint64))
    cells += _rows(lefts, PAIRS, ROWS).to(gl.int64) * (INPUTS // 16)
    sources = vectors, (cells, True), (cells + SPAN * (INPUTS // 16), True)
    scales = matrices.scales + _rows(lefts, PAIRS, CODES).to(gl.int64) * (INPUTS // GROUP)
    scales += gl.arange(0, 4, gl.SliceLayout(0, CODES))[None, :] * 16 // GROUP
    for ahead in gl.static_range(STAGES - 1):
        _fetch(ring, sources, ahead, INPUTS)

    left = gl.zeros([PAIRS, TOKENS], gl.float32, SUMS)
    right = gl.zeros_like(left)
    coming = _load_scales(scales, 0, SPAN, INPUTS, TURN)
    for turn in range((INPUTS + TURN - 1) // TURN):
        async_copy.wait_group(STAGES - 2)
        _fetch(ring, sources, turn + STAGES - 1, INPUTS)
        exponents, coming = coming, _load_scales(scales, turn + 1, SPAN, INPUTS, TURN)
        for strip in gl.static_range(TURN // STRIP):
            if strip < INPUTS % TURN // STRIP or turn < INPUTS // TURN:
                values = (
                    ring[0].index(turn % STAGES).slice(strip * STRIP, STRIP, dim=1).permute([1, 0])
                )
                first = _decode(ring[1].index(turn % STAGES), exponents[strip][0], strip, SUMS)
                on_left = warpgroup_mma(first, values, left, is_async=True)
                second = _decode(ring[2].index(turn % STAGES), exponents[strip][1], strip, SUMS)
                on_right = warpgroup_mma(second, values, right, is_async=True)
                left, right, _, _ = warpgroup_mma_wait(0, [on_left, on_right, first, second])
    async_copy.wait_group(0)
    return left * LEFT_OVER, right * LEFT_OVER


@gluon.jit
def _fetch(ring: gl.tuple, sources: gl.tuple, turn: gl.tensor, INPUTS: gl.constexpr) -> None:
    """Begin to copy a turn's activations, and both sides' codes."""
    for part in gl.static_range(3):
        _copy(ring[part], sources[part], turn, INPUTS if part == 0 else INPUTS // 16)
    async_copy.commit_group()


@gluon.jit
def _copy(
    buffers: "gl.shared_memory_descriptor", source: gl.tuple, turn: gl.tensor, WIDTH: gl.constexpr
) -> None:
    rows, live = source
    COLUMNS: gl.constexpr = buffers.shape[2]
    LAYOUT: gl.constexpr = rows.type.layout
    columns = turn * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    buffer = buffers.index(turn % buffers.shape[0])
    async_copy.async_copy_global_to_shared(buffer, rows + columns, (columns < WIDTH) & live)


@gluon.jit
def _load_scales(
    rows: gl.tensor, turn: gl.tensor, SPAN: gl.constexpr, INPUTS: gl.constexpr, TURN: gl.constexpr
) -> gl.tuple:
    """Give the exponents of a turn's strips, for each side."""
    exponents: gl.tuple = ()
    for strip in gl.static_range(TURN // STRIP):
        group = (turn * TURN + strip * STRIP) // GROUP
        left = rows + turn * (TURN // GROUP) + strip * (STRIP // GROUP)
        inside = group < INPUTS // GROUP
        exponents += ((gl.load(left, inside), gl.load(left + SPAN * (INPUTS // GROUP), inside)),)
    return exponents


@gluon.jit
def _decode(
    buffer: "gl.shared_memory_descriptor",
    exponents: gl.tensor,
    INDEX: gl.constexpr,
    SUMS: gl.constexpr,
) -> gl.tensor:
    """Give a strip's weights, [pairs, STRIP], as the tensor cores take them from registers."""
    CODES: gl.constexpr = exponents.type.layout
    codes = buffer.slice(4 * INDEX, 4, dim=1).load(CODES)
    scales = (exponents.to(gl.uint32) + RAISED) * 0x00800080  # in both halves
    low = _decode_word(codes.to(gl.uint32), scales)
    high = _decode_word((codes >> 32).to(gl.uint32), scales)
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    return gl.convert_layout(_side_by_side(low, high), WEIGHTS, assert_trivial=True)


@gluon.jit
def _decode_word(words: gl.tensor, scales: gl.tensor) -> gl.tensor:
    """Each byte's signs are moved six bits up from its magnitudes, where a bfloat16 has them."""
    pairs: gl.tuple = ()
    for octet in gl.static_range(2):
        moved = [words, words >> 6] if octet else [words << 8, words << 2]
        spread = gl.inline_asm_elementwise(_SIGNS_BESIDE, "=r,r,r", moved, gl.uint32, True, 1)
        for nibble in gl.static_range(2):
            tiny = (spread if nibble else spread << 4) & 0x81C081C0
            halves = gl.inline_asm_elementwise(
                _SCALE_PAIR, "=h,=h,r,r", [tiny, scales], (gl.bfloat16, gl.bfloat16), True, 1
            )
            pairs += (gl.join(halves[0], halves[1]).reshape([words.shape[0], 8]),)
    return _side_by_side(_side_by_side(pairs[0], pairs[1]), _side_by_side(pairs[2], pairs[3]))


@gluon.jit
def _side_by_side(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    """Concatenate columns. No value leaves its thread."""
    return gl.join(first, second).permute(0, 2, 1).reshape([first.shape[0], 2 * first.shape[1]])
