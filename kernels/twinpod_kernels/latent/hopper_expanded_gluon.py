"""`expanded_triton`'s attention on Hopper, for heads whose keys and values are of one size.

TMA joins a head's key to the rope key as it fetches them. See `hopper_ring_gluon`.
"""

from typing import NamedTuple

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
    hopper_block,
    new_ring,
)
from twinpod_kernels.attention.online_softmax_triton import KeyLayout
from twinpod_kernels.attention.work import TILE_FIELDS
from twinpod_kernels.latent.operands_triton import Layer, load_rotated
from twinpod_kernels.launch_triton import Gpu, await_inputs, current_gpu, launch

STRIP = gl.constexpr(64)  # the columns of one swizzle, and of one copy
TILE_STRIDE = gl.constexpr(TILE_FIELDS)


class Operands(NamedTuple):
    tiles: gl.tensor
    queries: gl.tensor
    earlier_counts: gl.tensor
    log_totals: gl.tensor
    out: gl.tensor


def fits_hopper(queries: Tensor, rope_keys: Tensor, out: Tensor, gpu: Gpu) -> bool:
    is_square = queries.shape[2] == out.shape[2] in (128, 256)
    return gpu.is_hopper and out.element_size() == 2 and is_square and rope_keys.shape[1] == 64


def hopper_expanded(
    layer: Layer,
    tiles: Tensor,
    queries: Tensor,
    keys: tuple[Tensor, Tensor],
    earlier: tuple[Tensor, Tensor],
    out: Tensor,
) -> None:
    _, heads, size = out.shape
    block = hopper_block(size)
    sizes = {"HEAD_SIZE": size, "PAGE_SIZE": block, "BLOCK": block, "SCALE": layer.SCALE}
    layout = KeyLayout(*(gl.constexpr(sizes.get(name, 0)) for name in KeyLayout._fields))
    sources = _as_pages(keys[0], heads, block), _as_pages(keys[1], 1, block)
    operands, item_count = Operands(tiles, queries, *earlier, out), len(tiles) * heads
    grid = (min(item_count, current_gpu().multiprocessors),)
    launch(_hopper_expanded, grid, layer, operands, layout, *sources, item_count, **LAUNCH_OPTIONS)


def _as_pages(lines: Tensor, heads: int, page_size: int) -> TensorDescriptor:
    """A page begins at every token, and overlaps the next."""
    tokens, width = lines.shape
    shape, strides = [tokens, heads, page_size, width // heads], [width, width // heads, width, 1]
    return TensorDescriptor(lines, shape, strides, [1, 1, page_size, STRIP.value], SWIZZLED)


@gluon.jit(do_not_specialize=["item_count"])
def _hopper_expanded(
    layer: Layer,
    operands: Operands,
    layout: KeyLayout,
    expanded: "tma.tensor_descriptor",
    rope_keys: "tma.tensor_descriptor",
    item_count: gl.tensor,
) -> None:
    """An *item* is one tile's tokens, in one head. Keys count as tokens do."""
    ring = new_ring(expanded, layout)
    await_inputs()
    gl.warp_specialize(
        [
            (_attend_items, (layer, operands, layout, item_count, ring, 0)),
            (_attend_items, (layer, operands, layout, item_count, ring, ROWS)),
            (_fetch_items, (layer, operands, layout, item_count, ring, expanded, rope_keys)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


@gluon.jit
def _item(layer: Layer, operands: Operands, item_count: gl.tensor, round: gl.tensor) -> gl.tuple:
    """Padding and shared prefixes have no keys."""
    item = dealt_item(round)
    tile, exists = operands.tiles + item // layer.HEADS * TILE_STRIDE, item < item_count
    first_token, token_count = gl.load(tile, exists, 0), gl.load(tile + 1, exists, 0)
    is_prompt = (token_count > 0) & (gl.load(tile + 5, exists, 0) == 0)
    earlier = gl.load(operands.earlier_counts + first_token)
    start = first_token - (gl.load(layer.positions + first_token) - earlier)
    end = gl.where(is_prompt, first_token + token_count, start)
    return item % layer.HEADS, first_token, earlier, start, end


@gluon.jit
def _fetch_items(
    layer: Layer,
    operands: Operands,
    layout: KeyLayout,
    item_count: gl.tensor,
    ring: gl.tuple,
    expanded: "tma.tensor_descriptor",
    rope_keys: "tma.tensor_descriptor",
) -> None:
    turn = 0
    for round in range(gl.cdiv(item_count, gl.num_programs(0))):
        head, _, _, start, end = _item(layer, operands, item_count, round)
        for block in range(start, end, layout.BLOCK):
            line = first_line(block, end, layout)
            for side in gl.static_range(2):  # keys, then values
                buffer, filled = claim(ring, turn, layout)
                for column in gl.static_range(0, layout.HEAD_SIZE, STRIP):
                    room = buffer.slice(column, STRIP, dim=3)
                    if side == 0 and column == layer.NOPE:
                        tma.async_copy_global_to_shared(
                            rope_keys, [block, 0, line, 0], filled, room
                        )
                    else:
                        place = [block, head, line, side * layer.NOPE + column]
                        tma.async_copy_global_to_shared(expanded, place, filled, room)
                turn += 1


@gluon.jit
def _attend_items(
    layer: Layer,
    operands: Operands,
    layout: KeyLayout,
    item_count: gl.tensor,
    ring: gl.tuple,
    FIRST_ROW: gl.constexpr,
) -> None:
    LINES: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, layout.BLOCK, 16])
    DTYPE: gl.constexpr = operands.queries.dtype.element_ty
    SHAPE: gl.constexpr = [ROWS, layout.HEAD_SIZE]
    room = gl.allocate_shared_memory(DTYPE, SHAPE, gl.NVMMASharedLayout(128, 16, rank=2))
    turn = 0
    for round in range(gl.cdiv(item_count, gl.num_programs(0))):
        head, first_token, earlier, start, end = _item(layer, operands, item_count, round)
        if start < end:
            first = first_token + FIRST_ROW
            _load_queries(layer, operands, room, head, _tokens(first, end, LINES))
            positions = _tokens(first, end, SCORES), gl.minimum(first, end - 1), end - 1
            state, turn = attend(room, positions, layout, ring, turn, start, end)
            _store_result(layer, operands, room, state, head, first, end, earlier > 0, LINES)


@gluon.jit
def _tokens(first: gl.tensor, end: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Rows past the end repeat the last token."""
    return gl.minimum(first + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), end - 1)


@gluon.jit
def _load_queries(
    layer: Layer,
    operands: Operands,
    room: "gl.shared_memory_descriptor",
    head: gl.tensor,
    tokens: gl.tensor,
) -> None:
    starts = operands.queries + (tokens.to(gl.int64) * layer.HEADS + head) * layer.VALUE
    dims = gl.arange(0, STRIP, gl.SliceLayout(0, tokens.type.layout.parent))[None, :]
    for column in gl.static_range(0, layer.VALUE, STRIP):
        if column == layer.NOPE:
            strip = load_rotated(layer, starts + column, tokens, dims)
        else:
            strip = gl.load(starts[:, None] + column + dims)
        if layer.query_scales is not None:
            scales = gl.load(layer.query_scales + gl.load(layer.positions + tokens))
            strip = strip.to(gl.float32) * scales[:, None]
        room.slice(column, STRIP, dim=1).store(strip.to(room.dtype))
    fence_async_shared()


@gluon.jit
def _store_result(
    layer: Layer,
    operands: Operands,
    room: "gl.shared_memory_descriptor",
    state: gl.tuple,
    head: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    has_earlier: gl.tensor,
    LINES: gl.constexpr,
) -> None:
    """Merge with the result over earlier keys. The queries' room turns it into whole lines."""
    weighted, peak, total = state
    SUMS: gl.constexpr = weighted.type.layout
    vectors = _tokens(first, end, SUMS) * layer.HEADS + head
    log_earlier = gl.load(operands.log_totals + vectors, has_earlier, float("-inf"))
    top = gl.maximum(peak, log_earlier)
    own, earlier = gl.exp2(peak - top), gl.exp2(log_earlier - top)
    whole = 1 / (total * own + earlier)
    room.store((weighted * (own * whole)[:, None]).to(room.dtype))

    BY_ROW: gl.constexpr = gl.SliceLayout(1, LINES)
    share = gl.convert_layout(earlier * whole, BY_ROW)[:, None]
    tokens = first + gl.arange(0, ROWS, BY_ROW)
    starts = operands.out + (tokens.to(gl.int64) * layer.HEADS + head) * layer.VALUE
    places = starts[:, None] + gl.arange(0, STRIP, gl.SliceLayout(0, LINES))[None, :]
    live = (tokens < end)[:, None]
    for column in gl.static_range(0, layer.VALUE, STRIP):
        strip = gl.load(places + column, live & has_earlier, 0.0) * share
        strip += room.slice(column, STRIP, dim=1).load(LINES)
        gl.store(places + column, strip.to(room.dtype), live)
