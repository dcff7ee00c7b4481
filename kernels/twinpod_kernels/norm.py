"""RMSNorm and LayerNorm, with an optional residual."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Norm:
    """With a bias it is LayerNorm, which also subtracts the mean. Without, it is RMSNorm."""

    weight: Tensor
    epsilon: float
    bias: Tensor | None = None


def normalize(x: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
    """Normalize each row of `x + residual`, which are [tokens, width]."""
    if residual is not None:
        x = x + residual
    if norm.bias is None:
        return F.rms_norm(x, norm.weight.shape, norm.weight, norm.epsilon)
    return F.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.epsilon)
