"""The inner loop of every attention kernel: a softmax that is updated one block of keys at a time.

Its state for each query is `weighted`, the values summed with weights 2 ** (score - peak); `peak`,
the highest score so far; and `total`, the sum of those weights.
"""

from typing import NamedTuple

import triton
import triton.language as tl

# The peak before any key. It is finite, so that a block of masked keys gives no NaN.
NO_PEAK = tl.constexpr(-1e30)


class KeySource(NamedTuple):
    """Where one KV head of one request lies."""

    key_head: tl.tensor
    value_head: tl.tensor
    blocks: tl.tensor_descriptor
    key_row: tl.tensor
    value_row: tl.tensor
    pages: tl.tensor  # the request's row of the page table; unread if PAGE_SIZE is 0


class KeyLayout(NamedTuple):
    HEAD_SIZE: tl.constexpr
    STRIDE: tl.constexpr  # elements between two slots
    PAGE_SIZE: tl.constexpr  # 0 when a key's slot is its position
    WINDOW: tl.constexpr  # 0 for none
    BLOCK: tl.constexpr
    MODE: tl.constexpr
    PREFETCH: tl.constexpr


@triton.jit
def empty_state(queries: tl.tensor) -> tl.tuple:
    ROWS: tl.constexpr = queries.shape[0]
    weighted = tl.zeros(queries.shape, tl.float32)
    return weighted, tl.full((ROWS,), NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit
def attend_range(
    state: tl.tuple,
    queries: tl.tensor,
    last_visible: tl.tensor,
    source: KeySource,
    start: tl.tensor,
    end: tl.tensor,
    layout: KeyLayout,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Fold the keys at positions `start` to `end` into the state of [rows, head] queries.

    A query sees positions up to its `last_visible`. Unless MASKED, the range is whole blocks that
    every query sees.
    """
    weighted, peak, total = state
    # The usual scale times log2(e), since powers of 2 are the cheap ones.
    SCALE: tl.constexpr = 1.4426950408889634 / layout.HEAD_SIZE**0.5
    dims = tl.arange(0, queries.shape[1])[None, :]
    if layout.MODE >= 1:
        page = tl.load(source.pages + start // layout.PAGE_SIZE, start < end, 0)
    for block in range(start, end, layout.BLOCK):
        positions = block + tl.arange(0, layout.BLOCK)
        # Past the end, read the last key again: an unwritten slot could hold a NaN.
        slots = tl.minimum(positions, end - 1) if MASKED else positions
        if layout.MODE >= 1:
            first = page * layout.PAGE_SIZE + block % layout.PAGE_SIZE
            page = tl.load(
                source.pages + tl.minimum(block + layout.BLOCK, end - 1) // layout.PAGE_SIZE
            )
            slots = first + (slots - block)
        elif layout.PAGE_SIZE:
            pages = tl.load(source.pages + slots // layout.PAGE_SIZE)
            slots = pages * layout.PAGE_SIZE + slots % layout.PAGE_SIZE
        if layout.MODE == 2 and not MASKED:
            keys = source.blocks.load([source.key_row + first, 0])
            values = source.blocks.load([source.value_row + first, 0])
        else:
            offsets = slots[:, None].to(tl.int64) * layout.STRIDE + dims
            keys = tl.load(source.key_head + offsets, dims < layout.HEAD_SIZE, 0.0)
            values = tl.load(source.value_head + offsets, dims < layout.HEAD_SIZE, 0.0)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if MASKED:
            distance = last_visible[:, None] - positions[None, :]
            visible = (distance >= 0) & (positions[None, :] < end)
            if layout.WINDOW:
                visible &= distance < layout.WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        weighted *= decay[:, None]
        weighted = tl.dot(weights.to(values.dtype), values, weighted, input_precision="ieee")
        peak = new_peak
    return weighted, peak, total


@triton.jit
def store_partial(partials: tl.tensor, index: tl.tensor, live: tl.tensor, state: tl.tuple) -> None:
    """Save each live query's state as entry `index` of `partials`, for `merge_partials`."""
    weighted, peak, total = state
    WIDTH: tl.constexpr = weighted.shape[1]
    entries = partials + index * (WIDTH + 4)
    tl.store(entries[:, None] + tl.arange(0, WIDTH)[None, :], weighted, live[:, None])
    tl.store(entries + WIDTH, peak, live)
    tl.store(entries + WIDTH + 1, total, live)


@triton.jit
def merge_partials(
    state: tl.tuple, partials: tl.tensor, index: tl.tensor, live: tl.tensor
) -> tl.tuple:
    """Fold the [parts, queries] entries `index` of `partials` into the queries' state."""
    weighted, peak, total = state
    WIDTH: tl.constexpr = weighted.shape[1]
    entries = partials + index * (WIDTH + 4)
    dims = tl.arange(0, WIDTH)[None, None, :]
    # Other programs wrote them during this launch, so they must come from L2.
    parts = tl.load(entries[:, :, None] + dims, live[:, :, None], 0.0, cache_modifier=".cg")
    peaks = tl.load(entries + WIDTH, live, NO_PEAK, cache_modifier=".cg")
    totals = tl.load(entries + WIDTH + 1, live, 0.0, cache_modifier=".cg")

    new_peak = tl.maximum(peak, tl.max(peaks, 0))
    decay, decays = tl.exp2(peak - new_peak), tl.exp2(peaks - new_peak[None, :])
    weighted = weighted * decay[:, None] + tl.sum(parts * decays[:, :, None], 0)
    return weighted, new_peak, total * decay + tl.sum(totals * decays, 0)
