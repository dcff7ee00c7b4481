"""The causal convolution on Triton.

A run's source can be its destination. So one program does all that touches a run's states: it
holds the old inputs, convolves the tokens that see them, and saves. That is all of decoding. The
other tokens of a prompt see only the step's own, and are convolved in parallel.
"""

import triton
import triton.language as tl
from torch import Tensor

from twinpod_kernels.launch_triton import admit_next, await_inputs, launch
from twinpod_kernels.recurrent.reference import CONVOLUTION_WIDTH, Convolution, RecurrentWork
from twinpod_kernels.recurrent.state_cache import StateCache
from twinpod_kernels.recurrent.state_cache_triton import StateOperand, as_operand, find_cells
from twinpod_kernels.recurrent.work import CHUNK_TOKENS
from twinpod_kernels.recurrent.work_triton import is_live, read_item, walker_count

PAST = tl.constexpr(CONVOLUTION_WIDTH - 1)
_EDGE_CHANNELS, _CHUNK_CHANNELS, _CHUNK_ROWS = 256, 1024, 8


def causal_convolution(
    x: Tensor, convolution: Convolution, cache: StateCache, work: RecurrentWork
) -> Tensor:
    (chunks, steps), channels, out = work, x.shape[1], x.new_empty(x.shape)
    operands = x, *convolution, out, x.stride(0), channels
    for items in filter(len, (steps, chunks)):
        launch(
            _convolve_edges,
            (triton.cdiv(channels, _EDGE_CHANNELS), walker_count(items)),
            *(as_operand(cache.memory), cache.convolution_start, items, len(items)),
            *(*operands, items is steps, _EDGE_CHANNELS),
        )
    if len(chunks):
        grid = triton.cdiv(channels, _CHUNK_CHANNELS), len(chunks), CHUNK_TOKENS // _CHUNK_ROWS
        launch(_convolve_chunks, grid, chunks, *operands, _CHUNK_ROWS, _CHUNK_CHANNELS)
    return out


@triton.jit(do_not_specialize=["first_cell", "length"])
def _convolve_edges(
    memory: StateOperand,
    first_cell: tl.tensor,
    items: tl.tensor,
    length: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: "tl.tensor | None",
    out: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    ARE_STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program serves some channels of some runs. Earlier steps wrote the old inputs."""
    lanes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    channels, inside = tl.minimum(lanes, CHANNELS - 1), lanes < CHANNELS
    cells, index = first_cell + channels, tl.program_id(1)
    admit_next()
    taps = [tl.load(weight + tap * CHANNELS + channels) for tap in (0, 1, 2, 3)]

    while is_live(items, index, length):
        run = read_item(items, index)
        has_source = inside & (run.source != 0) & (run.run_items > 0)
        old = (
            tl.load(find_cells(memory, run.source, cells), has_source, 0.0),
            tl.load(find_cells(memory, run.source, cells + CHANNELS), has_source, 0.0),
            tl.load(find_cells(memory, run.source, cells + 2 * CHANNELS), has_source, 0.0),
        )
        await_inputs()
        tl.debug_barrier()  # Several threads can hold one element. All must read it first.
        inputs = x + run.first.to(tl.int64) * STRIDE + channels
        for each in range(index, index + run.run_items):
            item = read_item(items, each)
            end = item.first + item.count - run.first
            for place in range(end - item.count, end if ARE_STEPS else tl.minimum(end, PAST)):
                total = tl.zeros((BLOCK,), tl.float32)
                for tap in tl.static_range(PAST + 1):
                    total += taps[tap] * _input_at(place - PAST + tap, inputs, old, STRIDE)
                row = out + (run.first + place).to(tl.int64) * CHANNELS
                tl.store(row + channels, _activate(total, bias, channels, inside), inside)
            if item.destination != 0:
                for tap in tl.static_range(PAST):
                    saved = find_cells(memory, item.destination, cells + tap * CHANNELS)
                    tl.store(saved, _input_at(end - PAST + tap, inputs, old, STRIDE), inside)
        index += tl.num_programs(1)
    await_inputs()


@triton.jit
def _convolve_chunks(
    chunks: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: "tl.tensor | None",
    out: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program serves some channels of some tokens of a chunk."""
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    rows, inside = tl.program_id(2) * ROWS + tl.arange(0, ROWS)[:, None], channels < CHANNELS

    await_inputs()
    chunk = read_item(chunks, tl.program_id(1))
    if tl.program_id(2) * ROWS < chunk.count:
        tokens = (chunk.first + rows).to(tl.int64)
        live = inside & (rows < chunk.count) & (tokens >= chunk.run_first + PAST)
        total = tl.zeros((ROWS, BLOCK), tl.float32)
        for tap in tl.static_range(PAST + 1):
            inputs = tl.load(x + (tokens - PAST + tap) * STRIDE + channels, live, 0.0)
            total += inputs.to(tl.float32) * tl.load(weight + tap * CHANNELS + channels, inside)
        tl.store(out + tokens * CHANNELS + channels, _activate(total, bias, channels, inside), live)


@triton.jit
def _input_at(
    place: tl.tensor, inputs: tl.tensor, old: tl.tuple, STRIDE: tl.constexpr
) -> tl.tensor:
    """Give the input at a place in the run. Before the run come the `old` ones."""
    new = tl.load(inputs + tl.maximum(place, 0) * STRIDE).to(tl.float32)
    earlier = tl.where(place == -1, old[2], tl.where(place == -2, old[1], old[0]))
    return tl.where(place >= 0, new, earlier)


@triton.jit
def _activate(
    total: tl.tensor, bias: "tl.tensor | None", channels: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    if bias is not None:
        total += tl.load(bias + channels, inside)
    return total * tl.sigmoid(total)
