"""The schedule of FlashAttention-3, in Triton's dialect Gluon, which its interpreter cannot run.

A kernel on it is persistent and warp-specialized. One warp fetches keys and values by TMA into a
*ring* of buffers. Two warpgroups each attend for half of an item's rows, and take a block's softmax
while the tensor cores weigh the values of the block before.

A line past the last key could hold a NaN. So a page that runs past it is read from before its own
start, where TMA gives zeros, and its keys come to lie at its end.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from twinpod_kernels.attention.online_softmax_triton import LOG2_E, NO_PEAK, KeyLayout, soft_capped

ROWS = gl.constexpr(64)  # of a warpgroup
SLOTS = gl.constexpr(4)  # Blocks of keys and of values alternate in the ring.
UNSEEN = gl.constexpr(1 << 30)  # a position past every token
SWIZZLED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)
LAUNCH_OPTIONS = {"num_warps": 4, "maxnreg": 168}  # for each of 12 warps


def hopper_block(head_size: int) -> int:
    """The keys in a turn. Wider heads leave fewer registers for scores, and less shared memory."""
    return 128 if head_size <= 128 else 64


@gluon.jit
def new_ring(source: "tma.tensor_descriptor", layout: KeyLayout) -> gl.tuple:
    SHAPE: gl.constexpr = [SLOTS, 1, 1, layout.BLOCK, layout.HEAD_SIZE]
    buffers = gl.allocate_shared_memory(source.dtype, SHAPE, source.layout)
    filled = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(filled.index(slot), count=1)
        mbarrier.init(emptied.index(slot), count=2)
    return buffers, filled, emptied


@gluon.jit
def dealt_item(round: gl.tensor) -> gl.tensor:
    """Items come longest first. Every other round is dealt backwards, which evens out the work."""
    place = gl.where(round % 2 == 0, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0))
    return round * gl.num_programs(0) + place


@gluon.jit
def claim(ring: gl.tuple, turn: gl.tensor, layout: KeyLayout) -> gl.tuple:
    """Wait for an empty buffer. Give it, and the barrier that the copies into it must name."""
    buffers, filled, emptied = ring
    slot = turn % SLOTS
    mbarrier.wait(emptied.index(slot), (turn // SLOTS + 1) & 1)
    mbarrier.expect(filled.index(slot), layout.BLOCK * layout.HEAD_SIZE * 2)
    return buffers.index(slot), filled.index(slot)


@gluon.jit
def first_line(page_start: gl.tensor, end: gl.tensor, layout: KeyLayout) -> gl.tensor:
    """Give the line of a page to read from: 0, or less if the keys end within it."""
    return gl.minimum(gl.maximum(end - page_start - layout.PAGE_SIZE, -layout.PAGE_SIZE), 0)


@gluon.jit
def attend(
    queries: "gl.shared_memory_descriptor",
    positions: gl.tuple,
    layout: KeyLayout,
    ring: gl.tuple,
    turn: gl.tensor,
    start: gl.tensor,
    end: gl.tensor,
) -> gl.tuple:
    """Give the softmax's state, as `online_softmax_triton` defines it, and the ring's next turn."""
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, layout.HEAD_SIZE, 16])
    BLOCK: gl.constexpr = layout.BLOCK
    BY_ROW: gl.constexpr = positions[0].type.layout
    SCORES: gl.constexpr = BY_ROW.parent
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    blank = gl.zeros([ROWS, BLOCK], gl.float32, SCORES)
    weighted = gl.zeros([ROWS, layout.HEAD_SIZE], gl.float32, SUMS)
    peak, total = gl.full([ROWS], NO_PEAK, gl.float32, BY_ROW), gl.zeros([ROWS], gl.float32, BY_ROW)

    keys = _take(ring, turn).permute([1, 0])
    scores = warpgroup_mma(queries, keys, blank, use_acc=False, is_async=True)
    scores = warpgroup_mma_wait(0, [scores])
    _give_back(ring, turn)
    exact, peak, total, decay = _softmax(scores, peak, total, positions, layout, start, end)
    weights = gl.convert_layout(exact.to(queries.dtype), WEIGHTS)
    for block in range(start + BLOCK, end, BLOCK):
        keys = _take(ring, turn + 2).permute([1, 0])
        scores = warpgroup_mma(queries, keys, blank, use_acc=False, is_async=True)
        weighted = warpgroup_mma(weights, _take(ring, turn + 1), weighted, is_async=True)
        scores = warpgroup_mma_wait(1, [scores])
        _give_back(ring, turn + 2)
        exact, peak, total, decay = _softmax(scores, peak, total, positions, layout, block, end)
        _take(ring, turn + 1)  # Its branch keeps the assembler from moving the next wait up.
        weighted, weights, total = warpgroup_mma_wait(0, [weighted, weights, total])
        _give_back(ring, turn + 1)
        weighted *= gl.convert_layout(decay, gl.SliceLayout(1, SUMS))[:, None]
        weights = gl.convert_layout(exact.to(queries.dtype), WEIGHTS)
        turn += 2
    weighted = warpgroup_mma(weights, _take(ring, turn + 1), weighted, is_async=True)
    weighted, weights = warpgroup_mma_wait(0, [weighted, weights])
    _give_back(ring, turn + 1)
    peak = gl.convert_layout(peak, gl.SliceLayout(1, SUMS))
    return (weighted, peak, gl.convert_layout(total, gl.SliceLayout(1, SUMS))), turn + 2


@gluon.jit
def _softmax(
    scores: gl.tensor,
    peak: gl.tensor,
    total: gl.tensor,
    positions: gl.tuple,
    layout: KeyLayout,
    block: gl.tensor,
    end: gl.tensor,
) -> gl.tuple:
    """Give a block's weights, the new peak and total, and the factor for what was summed before."""
    PAGE: gl.constexpr = layout.PAGE_SIZE
    BLOCK: gl.constexpr = layout.BLOCK
    SCALE: gl.constexpr = LOG2_E * layout.SCALE
    own, first, last = positions
    scores = soft_capped(scores, layout)
    is_masked = block + BLOCK > gl.minimum(end, first + 1)
    if layout.WINDOW:
        is_masked |= block <= last - layout.WINDOW
    if is_masked:
        columns = gl.arange(0, BLOCK, gl.SliceLayout(0, scores.type.layout))
        page_start = block + columns // PAGE * PAGE
        keys = block + columns + gl.minimum(end - page_start - PAGE, 0)  # as they were fetched
        keys = gl.where(keys >= page_start, keys, UNSEEN)[None, :]
        visible = keys <= own[:, None]
        if layout.WINDOW:
            visible &= keys > own[:, None] - layout.WINDOW
        scores = gl.where(visible, scores, float("-inf"))
    new_peak = gl.maximum(peak, gl.max(scores, 1) * SCALE)
    weights, decay = gl.exp2(scores * SCALE - new_peak[:, None]), gl.exp2(peak - new_peak)
    return weights, new_peak, total * decay + gl.sum(weights, 1), decay


@gluon.jit
def _take(ring: gl.tuple, turn: gl.tensor) -> "gl.shared_memory_descriptor":
    """Wait for a block of keys or values, and give its buffer."""
    buffers, filled, _ = ring
    mbarrier.wait(filled.index(turn % SLOTS), turn // SLOTS & 1)
    return buffers.index(turn % SLOTS).reshape([buffers.shape[3], buffers.shape[4]])


@gluon.jit
def _give_back(ring: gl.tuple, turn: gl.tensor) -> None:
    mbarrier.arrive(ring[2].index(turn % SLOTS))
