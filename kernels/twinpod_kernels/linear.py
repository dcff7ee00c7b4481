"""A linear layer with a norm before it and an epilogue after it. This composition defines it."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from twinpod_kernels.epilogue import Epilogue
from twinpod_kernels.norm import Norm, normalize

# For these token counts, CPU BLAS streams a left operand, but repacks a right one at each call.
_WEIGHTS_ON_THE_LEFT = range(4, 65)


@dataclass(frozen=True)
class Weights:
    matrix: Tensor  # [outputs, inputs]
    bias: Tensor | None = None

    @cached_property
    def transposed(self) -> Tensor:
        return self.matrix.T


def linear(x: Tensor, weights: Weights, norm: Norm | None, epilogue: Epilogue | None) -> Tensor:
    """Give `epilogue(norm(x) @ matrix.T + bias)` for a contiguous `x` of [tokens, inputs]."""
    if norm is not None:
        x = normalize(x, norm, None)
    if weights.bias is not None:
        product = torch.addmm(weights.bias, x, weights.transposed)
    elif x.shape[0] in _WEIGHTS_ON_THE_LEFT and x.is_cpu:
        product = torch.mm(weights.matrix, x.T).T.contiguous()
    else:
        product = torch.mm(x, weights.transposed)
    return product if epilogue is None else epilogue(product)
