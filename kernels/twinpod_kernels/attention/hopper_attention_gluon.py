"""FlashAttention for Hopper, on the schedule of FlashAttention-3, in Triton's dialect Gluon.

The kernel is persistent and warp-specialized. One warp fetches pages by TMA into a ring of buffers.
Two warpgroups each attend for half of a tile's rows, and take a block's softmax while the tensor
cores weigh the values of the block before. Triton's interpreter cannot run it.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from twinpod_kernels.attention.online_softmax_triton import (
    LOG2_E,
    NO_PEAK,
    KeyLayout,
    Operands,
    soft_capped,
)
from twinpod_kernels.attention.work import TILE_FIELDS
from twinpod_kernels.launch_triton import await_inputs, current_gpu, launch

ROWS = gl.constexpr(64)  # of a warpgroup
SLOTS = gl.constexpr(4)  # Blocks of keys and of values alternate in the ring.
UNSEEN = gl.constexpr(1 << 30)  # a position past every token
TILE_STRIDE = gl.constexpr(TILE_FIELDS)


def hopper_block(head_size: int) -> int:
    """The keys in a turn. Wider heads leave fewer registers for scores, and less shared memory."""
    return 128 if head_size <= 128 else 64


def hopper_attention(operands: Operands, layout: KeyLayout, pages: Tensor, tiles: Tensor) -> None:
    swizzled = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)
    heads = TensorDescriptor.from_tensor(pages.flatten(1, 2), [1, 1, *pages.shape[3:]], swizzled)
    item_count = len(tiles) * pages.shape[2]
    grid = (min(item_count, current_gpu().multiprocessors),)
    arguments = operands, layout, heads, tiles, item_count
    launch(_hopper_attention, grid, *arguments, num_warps=4, maxnreg=168)  # for each of 12 warps


@gluon.jit(do_not_specialize=["item_count"])
def _hopper_attention(
    operands: Operands,
    layout: KeyLayout,
    heads: "tma.tensor_descriptor",
    tiles: gl.tensor,
    item_count: gl.tensor,
) -> None:
    """An *item* is one tile's tokens, in the query heads of one KV head."""
    SHAPE: gl.constexpr = [SLOTS, 1, 1, layout.BLOCK, layout.HEAD_SIZE]
    buffers = gl.allocate_shared_memory(heads.dtype, SHAPE, heads.layout)
    filled = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(filled.index(slot), count=1)
        mbarrier.init(emptied.index(slot), count=2)
    ring = buffers, filled, emptied

    await_inputs()
    gl.warp_specialize(
        [
            (_attend_items, (operands, layout, tiles, item_count, ring, 0)),
            (_attend_items, (operands, layout, tiles, item_count, ring, ROWS)),
            (_fetch_items, (operands, layout, tiles, item_count, ring, heads)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


@gluon.jit
def _item(
    operands: Operands, layout: KeyLayout, tiles: gl.tensor, item_count: gl.tensor, round: gl.tensor
) -> gl.tuple:
    """Items come longest first. Every other round is dealt backwards, which evens out the work."""
    KV_HEADS: gl.constexpr = operands.HEADS // operands.GROUP
    place = gl.where(round % 2 == 0, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0))
    item = round * gl.num_programs(0) + place
    tile, exists = tiles + item // KV_HEADS * TILE_STRIDE, item < item_count
    first_token, token_count = gl.load(tile, exists, 0), gl.load(tile + 1, exists, 0)
    start, end = gl.load(tile + 2, exists, 0), gl.load(tile + 3, exists, 0)
    end = gl.minimum(end, gl.load(operands.positions + first_token + token_count - 1, end > 0) + 1)
    if layout.WINDOW:
        oldest = gl.load(operands.positions + first_token) + 1 - layout.WINDOW
        start = gl.maximum(start, oldest // layout.PAGE_SIZE * layout.PAGE_SIZE)
    return tile, item % KV_HEADS, first_token, token_count, start, gl.where(token_count > 0, end, 0)


@gluon.jit
def _fetch_items(
    operands: Operands,
    layout: KeyLayout,
    tiles: gl.tensor,
    item_count: gl.tensor,
    ring: gl.tuple,
    heads: "tma.tensor_descriptor",
) -> None:
    """An unwritten line could hold a NaN. So a page that runs past the last key is read from before
    its own start, where TMA gives zeros, and its keys come to lie at its end."""
    PAGE: gl.constexpr = layout.PAGE_SIZE
    BLOCK: gl.constexpr = layout.BLOCK
    buffers, filled, emptied = ring
    turn = 0
    for round in range(gl.cdiv(item_count, gl.num_programs(0))):
        _, kv_head, first_token, _, start, end = _item(operands, layout, tiles, item_count, round)
        table = operands.page_table + gl.load(operands.rows + first_token) * operands.PAGES_STRIDE
        for block in range(start, end, BLOCK):
            pages: gl.tuple = ()
            for part in gl.static_range(BLOCK // PAGE):
                pages += (gl.load(table + gl.minimum(block + part * PAGE, end - 1) // PAGE),)
            for side in gl.static_range(2):  # keys, then values
                slot, head = turn % SLOTS, side * (operands.HEADS // operands.GROUP) + kv_head
                mbarrier.wait(emptied.index(slot), (turn // SLOTS + 1) & 1)
                mbarrier.expect(filled.index(slot), BLOCK * layout.HEAD_SIZE * 2)
                for part in gl.static_range(BLOCK // PAGE):
                    line = gl.minimum(gl.maximum(end - block - (part + 1) * PAGE, -PAGE), 0)
                    room = buffers.index(slot).slice(part * PAGE, PAGE, dim=2)
                    tma.async_copy_global_to_shared(
                        heads, [pages[part], head, line, 0], filled.index(slot), room
                    )
                turn += 1


@gluon.jit
def _attend_items(
    operands: Operands,
    layout: KeyLayout,
    tiles: gl.tensor,
    item_count: gl.tensor,
    ring: gl.tuple,
    FIRST_ROW: gl.constexpr,
) -> None:
    SIZE: gl.constexpr = layout.HEAD_SIZE
    LINES: gl.constexpr = gl.BlockedLayout([1, 8], [256 // SIZE, SIZE // 8], [4, 1], [1, 0])
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, layout.BLOCK, 16])
    DTYPE: gl.constexpr = operands.queries.dtype.element_ty
    queries = gl.allocate_shared_memory(DTYPE, [ROWS, SIZE], gl.NVMMASharedLayout(128, 16, rank=2))
    dims = gl.arange(0, SIZE, gl.SliceLayout(0, LINES))[None, :]
    turn = 0
    for round in range(gl.cdiv(item_count, gl.num_programs(0))):
        item = _item(operands, layout, tiles, item_count, round)
        tile, _, first_token, token_count, start, end = item
        if token_count > 0:
            tokens, heads, live = _rows(operands, item, FIRST_ROW, LINES)
            starts = tokens.to(gl.int64) * operands.QUERY_STRIDE + heads * SIZE
            queries.store(gl.load(operands.queries + starts[:, None] + dims))
            fence_async_shared()
            own = gl.load(operands.positions + _rows(operands, item, FIRST_ROW, SCORES)[0])
            first = gl.load(operands.positions + first_token)
            last = gl.load(operands.positions + first_token + token_count - 1)

            state, turn = _attend(queries, (own, first, last), layout, ring, turn, start, end)

            if gl.load(tile + 5) == 0:
                # The queries' buffer is free, and turns the result into whole lines.
                queries.store(_normalized(operands, item, FIRST_ROW, state).to(DTYPE))
                starts = (tokens.to(gl.int64) * operands.HEADS + heads) * SIZE
                gl.store(operands.out + starts[:, None] + dims, queries.load(LINES), live[:, None])
            else:
                _store_partial(operands, item, FIRST_ROW, state)


@gluon.jit
def _attend(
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


@gluon.jit
def _rows(
    operands: Operands, item: gl.tuple, FIRST_ROW: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tuple:
    """Give each row's token and head, and whether it has one of its own."""
    _, kv_head, first_token, token_count, _, _ = item
    rows = FIRST_ROW + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    tokens = first_token + gl.minimum(rows // operands.GROUP, token_count - 1)
    heads = kv_head * operands.GROUP + rows % operands.GROUP
    return tokens, heads, rows // operands.GROUP < token_count


@gluon.jit
def _normalized(
    operands: Operands, item: gl.tuple, FIRST_ROW: gl.constexpr, state: gl.tuple
) -> gl.tensor:
    weighted, peak, total = state
    SUMS: gl.constexpr = weighted.type.layout
    if operands.sinks is not None:
        heads = _rows(operands, item, FIRST_ROW, SUMS)[1]
        total += gl.exp2(gl.load(operands.sinks + heads).to(gl.float32) * LOG2_E - peak)
    return weighted * (1 / total)[:, None]


@gluon.jit
def _store_partial(
    operands: Operands, item: gl.tuple, FIRST_ROW: gl.constexpr, state: gl.tuple
) -> None:
    """In the form that `merge_partial` reads."""
    weighted, peak, total = state
    SUMS: gl.constexpr = weighted.type.layout
    tile, _, first_token, _, _, _ = item
    tokens, heads, live = _rows(operands, item, FIRST_ROW, SUMS)
    index = (
        gl.load(tile + 4) + (tokens - first_token) * gl.load(tile + 5)
    ) * operands.HEADS + heads
    entries = operands.partials + index * (operands.WIDTH + 4)
    dims = gl.arange(0, operands.WIDTH, gl.SliceLayout(0, SUMS))
    gl.store(entries[:, None] + dims[None, :], weighted, live[:, None])
    gl.store(entries + operands.WIDTH, peak, live)
    gl.store(entries + operands.WIDTH + 1, total, live)
