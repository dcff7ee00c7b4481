"""A mixture of gated feed-forward experts."""

from dataclasses import dataclass

from torch import Tensor

from twinpod_kernels.epilogue import Gate
from twinpod_kernels.linear import Weights, linear


@dataclass(frozen=True, slots=True)
class Experts:
    gate_up: Tensor  # [experts, 2 * inner, width]
    down: Tensor  # [experts, width, inner]
    per_token: int
    renormalizes: bool = True  # or else the softmax is over all experts, chosen or not


def mix_experts(x: Tensor, logits: Tensor, experts: Experts, stream: Tensor) -> None:
    """Add to `stream` what each token's best experts make of `x`, weighted by their softmax.

    `x` and `stream` are [tokens, width], and `logits` is [tokens, experts]. Ties go to the first.
    """
    best, chosen = (
        ranked[:, : experts.per_token] for ranked in logits.sort(descending=True, stable=True)
    )
    rivals = (best if experts.renormalizes else logits).float()
    shares = (best - rivals.logsumexp(1, keepdim=True)).exp().to(x.dtype)
    for expert in chosen.unique().tolist():
        tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
        gated = linear(x[tokens], Weights(experts.gate_up[expert]), None, Gate())
        result = linear(gated, Weights(experts.down[expert]), None, None)
        stream.index_add_(0, tokens, result * shares[tokens, ranks, None])
