"""The output gates on Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinpod_kernels.launch_triton import admit_next, await_inputs, launch
from twinpod_kernels.recurrent.gates import GatedNorm

_BLOCK = 1024


def gated_norm(x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
    (tokens, width), out = x.shape, torch.empty_like(x)
    lanes = triton.next_power_of_2(norm.group)
    groups = max(_BLOCK // lanes, 1)
    launch(
        _gated_norm,
        (tokens, triton.cdiv(width, groups * norm.group)),
        *(x, gate, norm.weight, norm.epsilon, out, gate.stride(0), len(norm.weight)),
        *(norm.gates_first, width, norm.group, groups, lanes),
    )
    return out


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    (tokens, width), out = x.shape, torch.empty_like(x)
    sizes = gate.stride(0), gate.shape[1], width, _BLOCK
    launch(_sigmoid_gate, (tokens, triton.cdiv(width, _BLOCK)), x, gate, out, *sizes)
    return out


@triton.jit
def _gated_norm(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    out: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    WEIGHTS: tl.constexpr,
    GATES_FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program serves some groups of one token."""
    token, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)[None, :]
    groups = tl.program_id(1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)[:, None]
    columns, inside = groups * GROUP + lanes, (groups < WIDTH // GROUP) & (lanes < GROUP)
    scales = tl.load(weight + groups % (WEIGHTS // GROUP) * GROUP + lanes, inside).to(tl.float32)

    admit_next()  # The next GEMM starts on its weights while the scan runs.
    await_inputs()
    values = tl.load(x + token * WIDTH + columns, inside, 0.0).to(tl.float32)
    shares = tl.load(gate + token * GATE_STRIDE + columns, inside, 0.0).to(tl.float32)
    shares *= tl.sigmoid(shares)
    if GATES_FIRST:
        values *= shares
    else:
        scales *= shares
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / GROUP + epsilon) * scales
    tl.store(out + token * WIDTH + columns, values, inside)


@triton.jit
def _sigmoid_gate(
    x: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    GATES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program serves some columns of one token."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    await_inputs()
    values = tl.load(x + token * WIDTH + columns, inside).to(tl.float32)
    shares = tl.load(gate + token * GATE_STRIDE + columns % GATES, inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, values * tl.sigmoid(shares), inside)
