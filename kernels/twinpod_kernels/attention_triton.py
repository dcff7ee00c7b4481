"""Attention on Triton: one kernel for tiles and one for splits (see `attention_work`)."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from twinpod_kernels import attention_work
from twinpod_kernels.attention_work import HeadShape
from twinpod_kernels.batch import Batch
from twinpod_kernels.launch_triton import (
    arrival_counters,
    arrives_last,
    await_inputs,
    current_gpu,
    launch,
    prefetch,
)
from twinpod_kernels.softmax_triton import (
    KeyLayout,
    KeySource,
    attend_range,
    empty_state,
    merge_partials,
    store_partial,
)

TILE_FIELDS = tl.constexpr(attention_work.TILE_FIELDS)
SPLIT_FIELDS = tl.constexpr(attention_work.SPLIT_FIELDS)


class Operands(NamedTuple):
    queries: tl.tensor  # [tokens, heads, head_size]
    key_heads: tl.tensor  # [kv_heads, slots, head_size]
    value_heads: tl.tensor  # inside a kernel, a field named `values` would be hidden
    out: tl.tensor
    partials: tl.tensor
    rows: tl.tensor
    positions: tl.tensor
    page_table: tl.tensor
    kv_head_stride: tl.tensor
    HEADS: tl.constexpr
    GROUP: tl.constexpr
    QUERY_STRIDE: tl.constexpr  # between tokens
    PAGES_STRIDE: tl.constexpr
    WIDTH: tl.constexpr  # the head size, padded for `tl.dot`


class Pipeline(NamedTuple):
    block: int  # keys a turn
    warps: int
    stages: int
    mode: int = 0
    prefetch: int = 0
    registers: int | None = None


def tile_pipeline(shape: HeadShape) -> Pipeline:
    if shape.tile_rows < 128:
        return Pipeline(block=32, warps=4, stages=2)
    return Pipeline(block=64, warps=8, stages=3 if current_gpu().shared_bytes > 160_000 else 2)


def split_pipeline(shape: HeadShape, split_count: int) -> Pipeline:
    small = shape.head_size * shape.element_size <= 256
    return Pipeline(block=64, warps=4, stages=3) if small else Pipeline(32, warps=4, stages=2)


def attend_to_cache(queries: Tensor, cache: Tensor, batch: Batch, window: int | None) -> Tensor:
    keys, values = cache
    return _attend(queries, keys, values, batch, batch.page_size, window or 0)


def attend_both_ways(queries: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
    return _attend(queries, keys.transpose(0, 1), values.transpose(0, 1), batch, 0, 0)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, batch: Batch, page_size: int, window: int
) -> Tensor:
    _, heads, head_size = queries.shape
    shape = HeadShape(heads, len(keys), head_size, queries.element_size())
    width = max(triton.next_power_of_2(head_size), 16)
    tile_count, split_count = len(batch.tiles), len(batch.splits)
    out = queries.new_empty(queries.shape)
    partials = out.new_empty(shape.partial_count(split_count), heads, width + 4, dtype=torch.float)
    strides = queries.stride(0), batch.page_table.stride(0)
    operands = Operands(
        *(queries, keys, values, out, partials, batch.rows, batch.positions, batch.page_table),
        keys.stride(0),
        *map(tl.constexpr, (heads, shape.group, *strides, width)),
    )

    def run(kernel: triton.JITFunction, items: Tensor, pipeline: Pipeline, *more: object) -> None:
        sizes = (
            head_size,
            keys.stride(1),
            page_size,
            window,
            pipeline.block,
            pipeline.mode,
            pipeline.prefetch,
        )
        layout = KeyLayout(*map(tl.constexpr, sizes))
        options = {
            "num_warps": pipeline.warps,
            "num_stages": pipeline.stages,
            "maxnreg": pipeline.registers,
        }
        blocks = None
        if pipeline.mode == 2:
            blocks = TensorDescriptor(
                keys,
                [2 * keys.numel() // head_size, head_size],
                [head_size, 1],
                [pipeline.block, width],
            )
        launch(
            kernel,
            (shape.kv_heads, len(items)),
            operands,
            layout,
            blocks,
            keys.shape[1],
            items,
            *more,
            **options,
        )

    if tile_count:
        run(_attend_tiles, batch.tiles, tile_pipeline(shape), shape.tile_rows)
    if split_count:
        own_partials = len(partials) - split_count
        rows = triton.next_power_of_2(shape.group)
        pipeline = split_pipeline(shape, split_count)
        run(
            _attend_splits, batch.splits, pipeline, arrival_counters(out.device), own_partials, rows
        )
    return out


@triton.jit
def _attend_tiles(
    operands: Operands,
    layout: KeyLayout,
    blocks: tl.tensor,
    slot_count: tl.tensor,
    tiles: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """One program attends for one tile's tokens, in the query heads of one KV head."""
    kv_head, item = tl.program_id(0), tl.program_id(1)
    tile = tiles + item * TILE_FIELDS
    first_token, token_count = tl.load(tile), tl.load(tile + 1)
    start, end = tl.load(tile + 2), tl.load(tile + 3)
    if token_count == 0:
        if item == 0:
            await_inputs()
        return

    members = tl.arange(0, ROWS) // operands.GROUP
    live = members < token_count
    tokens = first_token + tl.minimum(members, token_count - 1)
    heads = kv_head * operands.GROUP + tl.arange(0, ROWS) % operands.GROUP
    source = _key_source(operands, layout, kv_head, first_token, blocks, slot_count)
    if layout.PAGE_SIZE:
        last_visible = tl.load(operands.positions + tokens)
    else:
        last_visible = tl.full((ROWS,), end - 1, tl.int32)
    end = tl.minimum(end, tl.max(last_visible) + 1)
    seen_by_all = tl.minimum(end, tl.min(last_visible) + 1)

    await_inputs()
    queries = _load_queries(operands, layout, tokens, heads)
    state = empty_state(queries)
    if layout.WINDOW:
        start = tl.maximum(start, tl.min(last_visible) + 1 - layout.WINDOW)
    else:
        middle = start + (seen_by_all - start) // layout.BLOCK * layout.BLOCK
        state = attend_range(state, queries, last_visible, source, start, middle, layout, False)
        start = middle
    state = attend_range(state, queries, last_visible, source, start, end, layout, True)

    first_partial, partial_stride = tl.load(tile + 4), tl.load(tile + 5)
    if partial_stride == 0:
        _store_result(operands, layout, tokens, heads, live, state)
    else:
        index = (first_partial + members * partial_stride) * operands.HEADS + heads
        store_partial(operands.partials, index, live, state)


@triton.jit(do_not_specialize=["own_partials"])
def _attend_splits(
    operands: Operands,
    layout: KeyLayout,
    blocks: tl.tensor,
    slot_count: tl.tensor,
    splits: tl.tensor,
    counters: tl.tensor,
    own_partials: tl.tensor,
    GROUP_ROWS: tl.constexpr,
) -> None:
    """One program attends for one token over one part of its keys, in the query heads of one KV
    head. The last of the token's programs to finish merges their partials, and the shared ones."""
    kv_head, item = tl.program_id(0), tl.program_id(1)
    split = splits + item * SPLIT_FIELDS
    token, part, parts = tl.load(split), tl.load(split + 1), tl.load(split + 2)
    start, first_shared, shared_parts = tl.load(split + 3), tl.load(split + 4), tl.load(split + 5)
    if parts == 0:
        if item == 0:
            await_inputs()
        return

    ROWS: tl.constexpr = max(GROUP_ROWS, 16)  # the fewest that `tl.dot` takes
    tokens = tl.full((ROWS,), token, tl.int32)
    live = tl.arange(0, ROWS) < operands.GROUP
    heads = kv_head * operands.GROUP + tl.arange(0, ROWS) % operands.GROUP
    source = _key_source(operands, layout, kv_head, token, blocks, slot_count)
    position = tl.load(operands.positions + token)
    if layout.WINDOW:
        start = tl.maximum(start, position + 1 - layout.WINDOW)
    part_keys = tl.cdiv(position + 1 - start, parts * layout.BLOCK) * layout.BLOCK
    start += part * part_keys
    end = tl.minimum(start + part_keys, position + 1)
    if layout.PREFETCH:
        early = tl.minimum(start + tl.arange(0, layout.PREFETCH), end - 1)
        early = (
            tl.load(source.pages + early // layout.PAGE_SIZE) * layout.PAGE_SIZE
            + early % layout.PAGE_SIZE
        )
        lines = (
            early[:, None].to(tl.int64) * layout.STRIDE
            + tl.arange(0, operands.WIDTH // 64)[None, :] * 64
        )
        prefetch(source.key_head + lines)
        prefetch(source.value_head + lines)

    await_inputs()
    queries = _load_queries(operands, layout, tokens, heads)
    last_visible = tl.full((ROWS,), position, tl.int32)
    state = empty_state(queries)
    state = attend_range(state, queries, last_visible, source, start, end, layout, True)
    if parts + shared_parts == 1:
        _store_result(operands, layout, tokens, heads, live, state)
        return

    store_partial(operands.partials, (own_partials + item) * operands.HEADS + heads, live, state)
    if arrives_last(counters + (item - part) * tl.num_programs(0) + kv_head, parts):
        members = tl.arange(0, GROUP_ROWS)
        in_group = members < operands.GROUP
        group = kv_head * operands.GROUP + members
        merged = empty_state(tl.zeros((GROUP_ROWS, operands.WIDTH), tl.float32))
        AT_ONCE: tl.constexpr = max(32 // GROUP_ROWS, 1)
        for first in range(0, shared_parts + parts, AT_ONCE):
            which = first + tl.arange(0, AT_ONCE)[:, None]
            own = own_partials + item - part + which - shared_parts
            index = tl.where(which < shared_parts, first_shared + which, own)
            wanted = (which < shared_parts + parts) & in_group[None, :]
            index = index * operands.HEADS + group[None, :]
            merged = merge_partials(merged, operands.partials, index, wanted)
        owner = tl.full((GROUP_ROWS,), token, tl.int32)
        _store_result(operands, layout, owner, group, in_group, merged)


@triton.jit
def _key_source(
    operands: Operands,
    layout: KeyLayout,
    kv_head: tl.tensor,
    token: tl.tensor,
    blocks: tl.tensor,
    slot_count: tl.tensor,
) -> KeySource:
    offset = kv_head.to(tl.int64) * operands.kv_head_stride
    if layout.PAGE_SIZE == 0:  # the keys are the batch's own, from the request's first token on
        offset += (token - tl.load(operands.positions + token)).to(tl.int64) * layout.STRIDE
    pages = operands.page_table + tl.load(operands.rows + token) * operands.PAGES_STRIDE
    return KeySource(
        operands.key_heads + offset,
        operands.value_heads + offset,
        0 if blocks is None else blocks,
        kv_head * slot_count,
        (kv_head + tl.num_programs(0)) * slot_count,
        pages,
    )


@triton.jit
def _load_queries(
    operands: Operands, layout: KeyLayout, tokens: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    dims = tl.arange(0, operands.WIDTH)[None, :]
    starts = tokens.to(tl.int64) * operands.QUERY_STRIDE + heads * layout.HEAD_SIZE
    return tl.load(operands.queries + starts[:, None] + dims, dims < layout.HEAD_SIZE, 0.0)


@triton.jit
def _store_result(
    operands: Operands,
    layout: KeyLayout,
    tokens: tl.tensor,
    heads: tl.tensor,
    live: tl.tensor,
    state: tl.tuple,
) -> None:
    weighted, _, total = state
    dims = tl.arange(0, operands.WIDTH)[None, :]
    starts = (tokens.to(tl.int64) * operands.HEADS + heads) * layout.HEAD_SIZE
    inside = live[:, None] & (dims < layout.HEAD_SIZE)
    tl.store(operands.out + starts[:, None] + dims, weighted * (1 / total)[:, None], inside)
