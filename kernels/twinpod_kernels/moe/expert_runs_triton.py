"""Deals the experts' lists out to the programs of a grouped GEMM."""

import triton
import triton.language as tl


@triton.jit
def find_run(
    counts: tl.tensor, experts: tl.tensor, RUN_TOKENS: tl.constexpr, BLOCKS: tl.constexpr
) -> tl.tuple:
    """Give this program's expert, its block of outputs, its run's start, and the list's length.

    Programs that read the same weights are neighbours, so that all but one find them in L2. Those
    that are left over get an expert past the last.
    """
    program, lengths = tl.program_id(0), tl.load(counts + experts)
    programs = tl.cdiv(lengths, RUN_TOKENS) * BLOCKS
    passed = tl.cumsum(programs, 0) <= program
    expert = tl.sum(passed.to(tl.int32), 0)
    program -= tl.sum(tl.where(passed, programs, 0), 0)
    count = tl.load(counts + expert, expert < experts.shape[0], 1)
    runs = tl.cdiv(count, RUN_TOKENS)
    return expert, program // runs, program % runs * RUN_TOKENS, count
