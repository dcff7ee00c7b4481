"""Paged attention on Triton: FlashAttention for tiles, flash-decoding for splits (see `work`)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinpod_kernels.attention.hopper_attention_gluon import hopper_attention
from twinpod_kernels.attention.hopper_ring_gluon import hopper_block
from twinpod_kernels.attention.kv_cache import FP8_CACHE, PagedCache
from twinpod_kernels.attention.online_softmax_triton import (
    LOG2_E,
    KeyLayout,
    KeySource,
    Operands,
    attend_range,
    empty_state,
    find_lines,
    merge_partial,
    store_partial,
)
from twinpod_kernels.attention.pipelines import (
    FASTEST,
    Pipeline,
    PipelineRules,
)
from twinpod_kernels.attention.segments_triton import attend_segments, segment_keys
from twinpod_kernels.attention.spec import AttentionSpec, WorkList
from twinpod_kernels.attention.work import SPLIT_FIELDS, TILE_FIELDS, HeadShape
from twinpod_kernels.batch import Batch
from twinpod_kernels.launch_triton import (
    arrival_counters,
    arrives_last,
    await_inputs,
    current_gpu,
    launch,
    prefetch,
)

TILE_STRIDE = tl.constexpr(TILE_FIELDS)
SPLIT_STRIDE = tl.constexpr(SPLIT_FIELDS)
MERGED_AT_ONCE = tl.constexpr(8)  # partials whose loads are in flight together


def paged_attention(
    queries: Tensor,
    cache: PagedCache,
    batch: Batch,
    work: WorkList,
    spec: AttentionSpec,
    rules: PipelineRules = FASTEST,
) -> Tensor:
    keys, values = cache.pages[0]
    return _attend(queries, keys, values, batch, work, spec, cache, rules)


def bidirectional_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    work: WorkList,
    spec: AttentionSpec,
    rules: PipelineRules = FASTEST,
) -> Tensor:
    keys, values = keys.transpose(0, 1), values.transpose(0, 1)
    return _attend(queries, keys, values, batch, work, spec, None, rules)


def _attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    work: WorkList,
    spec: AttentionSpec,
    cache: PagedCache | None,
    rules: PipelineRules,
) -> Tensor:
    """`keys` and `values` are those of the first page, or with no cache, the step's own."""
    _, heads, head_size = queries.shape
    shape = HeadShape(heads, len(keys), head_size, queries.element_size())
    page_table, (_, page_size, _, page_lines) = (
        (cache.page_table, cache.geometry) if cache else (None, (0, 0, 0, 0))
    )
    width = max(triton.next_power_of_2(head_size), 16)
    alibi = (1 << spec.alibi_heads.bit_length()) // 2, spec.first_head if spec.alibi_heads else 0
    tile_count, split_count, in_fp8 = len(work.tiles), len(work.splits), keys.dtype == FP8_CACHE
    out = queries.new_empty(queries.shape)
    partials = out.new_empty(shape.partial_count(split_count), heads, width + 4, dtype=torch.float)
    strides = queries.stride(0), 0 if page_table is None else page_table.stride(0)
    operands = Operands(
        *(queries, keys, values, out, partials, batch.rows, batch.positions, page_table),
        keys.stride(0),
        tuple(spec.cache_scales) if in_fp8 else None,
        spec.sinks,
        *map(tl.constexpr, (heads, shape.group, *strides, width)),
    )

    def layout(block: int) -> KeyLayout:
        lines = head_size, keys.stride(1), page_size, page_lines, spec.window or 0, block
        scores = spec.scale or head_size**-0.5, spec.soft_cap or 0, *alibi
        reach = 0 if spec.relative_bias is None else spec.relative_bias.shape[1] // 2
        return KeyLayout(*map(tl.constexpr, (*lines, *scores, reach, rules.segment)))

    def run(kernel: triton.JITFunction, items: Tensor, pipeline: Pipeline, *more: object) -> None:
        launch(
            kernel,
            (shape.kv_heads, len(items)),
            *(operands, layout(pipeline.block), items, *more),
            num_warps=pipeline.warps,
            num_stages=pipeline.stages,
            maxnreg=pipeline.registers,
        )

    bias, gpu = spec.relative_bias, current_gpu()
    if tile_count and spec.sees_ahead and batch.last_visible is not None:
        # Such steps are rare. They all take one pipeline, so that one dummy run compiles it.
        pipeline = rules.tiles(shape, 0, in_fp8, gpu)
        run(_flash_attention, work.tiles, pipeline, batch.last_visible, bias, shape.tile_rows)
    elif tile_count and cache and rules.takes_hopper_attention(shape, cache, spec, gpu):
        hopper_attention(operands, layout(hopper_block(head_size)), cache.pages, work.tiles)
    elif tile_count:
        pipeline = rules.tiles(shape, tile_count, in_fp8, gpu)
        run(_flash_attention, work.tiles, pipeline, None, bias, shape.tile_rows)
    if split_count:
        pipeline = rules.splits(shape, split_count, in_fp8, gpu)
        merging = arrival_counters(out.device), len(partials) - split_count
        rows = triton.next_power_of_2(shape.group), pipeline.fewest_rows
        run(_flash_decoding, work.splits, pipeline, *merging, bias, *rows, pipeline.prefetch)
    return out


@triton.jit
def _flash_attention(
    operands: Operands,
    layout: KeyLayout,
    tiles: tl.tensor,
    sees_up_to: "tl.tensor | None",
    bias: "tl.tensor | None",
    ROWS: tl.constexpr,
) -> None:
    """One program attends for one tile's tokens, in the query heads of one KV head."""
    kv_head, item = tl.program_id(0), tl.program_id(1)
    tile = tiles + item * TILE_STRIDE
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
    source = _key_source(operands, layout, kv_head, first_token)
    own = tl.load(operands.positions + tokens)
    if layout.PAGE_SIZE:
        last_visible = own if sees_up_to is None else tl.load(sees_up_to + tokens)
    elif layout.WINDOW:
        last_visible = own + (layout.WINDOW - 1)
    else:
        last_visible = tl.full((ROWS,), end - 1, tl.int32)
    end = tl.minimum(end, tl.max(last_visible) + 1)
    seen_by_all = tl.minimum(end, tl.min(last_visible) + 1)

    await_inputs()
    queries = _load_queries(operands, layout, tokens, heads)
    state = empty_state(queries)
    ATTEND: tl.constexpr = attend_segments if layout.SEGMENT else attend_range
    if layout.WINDOW:
        start = tl.maximum(start, tl.min(own) + 1 - layout.WINDOW)
    else:
        if layout.SEGMENT:
            middle = tl.maximum(seen_by_all & -segment_keys(seen_by_all, layout), start)
        else:
            middle = start + (seen_by_all - start) // layout.BLOCK * layout.BLOCK
        state = ATTEND(
            state, queries, heads, last_visible, source, start, middle, layout, False, own, bias
        )
        start = middle
    state = ATTEND(state, queries, heads, last_visible, source, start, end, layout, True, own, bias)

    first_partial, partial_stride = tl.load(tile + 4), tl.load(tile + 5)
    if partial_stride == 0:
        _store_result(operands, layout, tokens, heads, live, state)
    else:
        index = (first_partial + members * partial_stride) * operands.HEADS + heads
        store_partial(operands.partials, index, live, state)


@triton.jit(do_not_specialize=["own_partials"])
def _flash_decoding(
    operands: Operands,
    layout: KeyLayout,
    splits: tl.tensor,
    counters: tl.tensor,
    own_partials: tl.tensor,
    bias: "tl.tensor | None",
    GROUP_ROWS: tl.constexpr,
    FEWEST_ROWS: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    """One program attends for one token over one part of its keys, in the query heads of one KV
    head. The first part takes in the shared partials, and the last to finish merges the parts."""
    kv_head, item = tl.program_id(0), tl.program_id(1)
    split = splits + item * SPLIT_STRIDE
    token, part, parts = tl.load(split), tl.load(split + 1), tl.load(split + 2)
    start, first_shared, shared_parts = tl.load(split + 3), tl.load(split + 4), tl.load(split + 5)
    if parts == 0:
        if item == 0:
            await_inputs()
        return

    ROWS: tl.constexpr = max(GROUP_ROWS, FEWEST_ROWS)
    tokens = tl.full((ROWS,), token, tl.int32)
    live = tl.arange(0, ROWS) < operands.GROUP
    heads = kv_head * operands.GROUP + tl.arange(0, ROWS) % operands.GROUP
    source = _key_source(operands, layout, kv_head, token)
    position = tl.load(operands.positions + token)
    if layout.WINDOW:
        start = tl.maximum(start, position + 1 - layout.WINDOW)
    if layout.SEGMENT:  # The host has cut the keys. A part ends where the next item begins.
        end = tl.load(split + SPLIT_STRIDE + 3, part + 1 < parts, position + 1)
    else:
        part_keys = tl.cdiv(position + 1 - start, parts * layout.BLOCK) * layout.BLOCK
        start += part * part_keys
        end = start + part_keys
    end = tl.minimum(end, position + 1)
    if PREFETCH:
        lines = find_lines(source, start + tl.arange(0, PREFETCH), end, layout).to(tl.int64)
        places = lines[:, None] * layout.STRIDE + tl.arange(0, max(operands.WIDTH // 64, 1)) * 64
        prefetch(source.key_head + places)
        prefetch(source.value_head + places)

    await_inputs()
    queries = _load_queries(operands, layout, tokens, heads)
    last_visible = tl.full((ROWS,), position, tl.int32)
    state = empty_state(queries)
    own = None if bias is None else last_visible
    if layout.SEGMENT:  # Keys are folded in their order, so a shared prefix comes first.
        if part == 0:
            state = _merge_shared(state, operands, first_shared, shared_parts, heads, live)
        state = attend_segments(
            state, queries, heads, last_visible, source, start, end, layout, True, own, bias
        )
    else:
        state = attend_range(
            state, queries, heads, last_visible, source, start, end, layout, True, own, bias
        )
        if part == 0:
            state = _merge_shared(state, operands, first_shared, shared_parts, heads, live)
    if parts == 1:
        _store_result(operands, layout, tokens, heads, live, state)
        return

    store_partial(operands.partials, (own_partials + item) * operands.HEADS + heads, live, state)
    if arrives_last(counters + (item - part) * tl.num_programs(0) + kv_head, parts):
        members = tl.arange(0, GROUP_ROWS)
        in_group = members < operands.GROUP
        group = kv_head * operands.GROUP + members
        merged = empty_state(tl.zeros((GROUP_ROWS, operands.WIDTH), tl.float32))
        for first in range(0, parts, MERGED_AT_ONCE):
            for step in tl.static_range(MERGED_AT_ONCE):
                entries = (own_partials + item - part + first + step) * operands.HEADS + group
                wanted = in_group & (first + step < parts)
                merged = merge_partial(merged, operands.partials, entries, wanted)
        owner = tl.full((GROUP_ROWS,), token, tl.int32)
        _store_result(operands, layout, owner, group, in_group, merged)


@triton.jit
def _merge_shared(
    state: tl.tuple,
    operands: Operands,
    first: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    live: tl.tensor,
) -> tl.tuple:
    for index in range(first, first + count):
        state = merge_partial(state, operands.partials, index * operands.HEADS + heads, live)
    return state


@triton.jit
def _key_source(
    operands: Operands, layout: KeyLayout, kv_head: tl.tensor, token: tl.tensor
) -> KeySource:
    offset = kv_head.to(tl.int64) * operands.kv_head_stride
    if layout.PAGE_SIZE == 0:  # the keys are the batch's own, from the request's first token on
        offset += (token - tl.load(operands.positions + token)).to(tl.int64) * layout.STRIDE
        pages = operands.rows  # unread
    else:
        pages = operands.page_table + tl.load(operands.rows + token) * operands.PAGES_STRIDE
    return KeySource(operands.key_heads + offset, operands.value_heads + offset, pages)


@triton.jit
def _load_queries(
    operands: Operands, layout: KeyLayout, tokens: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    dims = tl.arange(0, operands.WIDTH)[None, :]
    starts = tokens.to(tl.int64) * operands.QUERY_STRIDE + heads * layout.HEAD_SIZE
    queries = tl.load(operands.queries + starts[:, None] + dims, dims < layout.HEAD_SIZE, 0.0)
    if operands.scales is not None:
        # FP8 becomes float16 in a quarter of the instructions that bfloat16 takes.
        DTYPE: tl.constexpr = tl.float16 if queries.dtype == tl.bfloat16 else queries.dtype
        queries = (queries.to(tl.float32) * operands.scales[0]).to(DTYPE)
    return queries


@triton.jit
def _store_result(
    operands: Operands,
    layout: KeyLayout,
    tokens: tl.tensor,
    heads: tl.tensor,
    live: tl.tensor,
    state: tl.tuple,
) -> None:
    weighted, peak, total = state
    if operands.sinks is not None:
        total += tl.exp2(tl.load(operands.sinks + heads).to(tl.float32) * LOG2_E - peak)
    if operands.scales is not None:
        total /= operands.scales[1]
    dims = tl.arange(0, operands.WIDTH)[None, :]
    starts = (tokens.to(tl.int64) * operands.HEADS + heads) * layout.HEAD_SIZE
    inside = live[:, None] & (dims < layout.HEAD_SIZE)
    tl.store(operands.out + starts[:, None] + dims, weighted * (1 / total)[:, None], inside)
