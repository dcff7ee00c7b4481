"""Paged attention's tiles on Hopper. See `hopper_ring_gluon`."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from twinpod_kernels.attention.hopper_ring_gluon import (
    LAUNCH_OPTIONS,
    ROWS,
    SWIZZLED,
    attend,
    claim,
    dealt_item,
    first_line,
    new_ring,
)
from twinpod_kernels.attention.online_softmax_triton import LOG2_E, KeyLayout, Operands
from twinpod_kernels.attention.work import TILE_FIELDS
from twinpod_kernels.launch_triton import await_inputs, current_gpu, launch

TILE_STRIDE = gl.constexpr(TILE_FIELDS)


def hopper_attention(operands: Operands, layout: KeyLayout, pages: Tensor, tiles: Tensor) -> None:
    heads = TensorDescriptor.from_tensor(pages.flatten(1, 2), [1, 1, *pages.shape[3:]], SWIZZLED)
    item_count = len(tiles) * pages.shape[2]
    grid = (min(item_count, current_gpu().multiprocessors),)
    launch(_hopper_attention, grid, operands, layout, heads, tiles, item_count, **LAUNCH_OPTIONS)


@gluon.jit(do_not_specialize=["item_count"])
def _hopper_attention(
    operands: Operands,
    layout: KeyLayout,
    heads: "tma.tensor_descriptor",
    tiles: gl.tensor,
    item_count: gl.tensor,
) -> None:
    """An *item* is one tile's tokens, in the query heads of one KV head."""
    ring = new_ring(heads, layout)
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
    KV_HEADS: gl.constexpr = operands.HEADS // operands.GROUP
    item = dealt_item(round)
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
    PAGE: gl.constexpr = layout.PAGE_SIZE
    BLOCK: gl.constexpr = layout.BLOCK
    turn = 0
    for round in range(gl.cdiv(item_count, gl.num_programs(0))):
        _, kv_head, first_token, _, start, end = _item(operands, layout, tiles, item_count, round)
        table = operands.page_table + gl.load(operands.rows + first_token) * operands.PAGES_STRIDE
        for block in range(start, end, BLOCK):
            pages: gl.tuple = ()
            for part in gl.static_range(BLOCK // PAGE):
                pages += (gl.load(table + gl.minimum(block + part * PAGE, end - 1) // PAGE),)
            for side in gl.static_range(2):  # keys, then values
                head = side * (operands.HEADS // operands.GROUP) + kv_head
                buffer, filled = claim(ring, turn, layout)
                for part in gl.static_range(BLOCK // PAGE):
                    place = [pages[part], head, first_line(block + part * PAGE, end, layout), 0]
                    room = buffer.slice(part * PAGE, PAGE, dim=2)
                    tma.async_copy_global_to_shared(heads, place, filled, room)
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

            state, turn = attend(queries, (own, first, last), layout, ring, turn, start, end)

            if gl.load(tile + 5) == 0:
                # The queries' buffer is free, and turns the result into whole lines.
                queries.store(_normalized(operands, item, FIRST_ROW, state).to(DTYPE))
                starts = (tokens.to(gl.int64) * operands.HEADS + heads) * SIZE
                gl.store(operands.out + starts[:, None] + dims, queries.load(LINES), live[:, None])
            else:
                _store_partial(operands, item, FIRST_ROW, state)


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
