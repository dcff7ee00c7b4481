"""The gated delta rule and Mamba-2's scan on Triton: single steps here, and chunks beside them."""

import triton
import triton.language as tl
from torch import Tensor

from twinpod_kernels.launch_triton import admit_next, await_inputs, launch
from twinpod_kernels.recurrent.chunked_scan_triton import scan_chunks
from twinpod_kernels.recurrent.reference import Recurrence, RecurrentWork
from twinpod_kernels.recurrent.scan_operands_triton import (
    ScanOperand,
    find_head,
    length_scales,
    load_gates,
    load_queries_and_keys,
    load_values,
    scan_operand,
)
from twinpod_kernels.recurrent.state_cache import StateCache
from twinpod_kernels.recurrent.state_cache_triton import StateOperand, as_operand
from twinpod_kernels.recurrent.work_triton import is_live, read_item, walker_count

_STEP_ROWS = 16  # for one warp, which sums a row with no shared memory


def scan(
    qkv: Tensor,
    steps: Tensor,
    betas: Tensor | None,
    recurrence: Recurrence,
    cache: StateCache,
    work: RecurrentWork,
) -> Tensor:
    heads, _, key_size, value_size = recurrence.shape
    operand = scan_operand(qkv, steps, betas, recurrence)
    memory, first_head = as_operand(cache.memory), cache.heads_start // (value_size * key_size)
    out = qkv.new_empty(len(qkv), heads * value_size)
    if len(items := work.steps):
        grid = triton.cdiv(value_size, _STEP_ROWS), heads, walker_count(items)
        arguments = operand, memory, first_head, items, len(items), out, _STEP_ROWS
        launch(_scan_steps, grid, *arguments, num_warps=1)
    if len(work.chunks):
        scan_chunks(operand, recurrence.shape, memory, first_head, work.chunks, out)
    return out


@triton.jit(do_not_specialize=["first_head", "length"])
def _scan_steps(
    scan: ScanOperand,
    memory: StateOperand,
    first_head: tl.tensor,
    items: tl.tensor,
    length: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """One program advances some rows of one head's state, for some runs.

    It reads them once, and since earlier steps wrote them, while the previous kernel still runs.
    """
    head, index = tl.program_id(1), tl.program_id(2)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    lanes, is_row = tl.arange(0, scan.KEY_LANES)[None, :], rows < scan.VALUE_SIZE
    cells, inside = rows[:, None] * scan.KEY_SIZE + lanes, is_row[:, None] & (lanes < scan.KEY_SIZE)

    admit_next()
    while is_live(items, index, length):
        run = read_item(items, index)
        source = find_head(memory, scan, run.source, first_head + head)
        state = tl.load(source + cells, inside & ((run.source != 0) & (run.run_items > 0)), 0.0)
        await_inputs()
        for each in range(index, index + run.run_items):
            step = read_item(items, each)
            destination = find_head(memory, scan, step.destination, first_head + head)
            state, result = _advance(scan, head, step.first, step.count > 0, rows, state)
            tl.debug_barrier()  # Several threads can hold one element. All must read it first.
            tl.store(destination + cells, state, inside)
            place = (step.first.to(tl.int64) * scan.HEADS + head) * scan.VALUE_SIZE
            tl.store(out + place + rows, result, is_row)
        index += tl.num_programs(2)
    await_inputs()


@triton.jit
def _advance(
    scan: ScanOperand,
    head: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    rows: tl.tensor,
    state: tl.tensor,
) -> tl.tuple:
    """Give these rows of the state after the token, and of its output."""
    query, key = load_queries_and_keys(scan, head, token, live)
    value = load_values(scan, head, token, live, rows).to(tl.float32)
    log_decay, strength = load_gates(scan, head, token, live)
    state *= tl.exp(log_decay)
    written = value
    if scan.betas is not None:
        query_scale, key_scale = length_scales(scan, query, key)
        query, key = query * query_scale[:, None], key * key_scale[:, None]
        written -= tl.sum(state * key, 1)
    state += (strength * written)[:, None] * key
    result = tl.sum(state * query, 1)
    if scan.skips is not None:
        result += tl.load(scan.skips + head) * value
    return state, result
