"""A linear layer with a norm before it and an epilogue after it. This composition defines it."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from twinpod_kernels.epilogue import Epilogue
from twinpod_kernels.norm import Norm, normalize

_FEW_TOKENS = 64


@dataclass(frozen=True, slots=True)
class Weights:
    matrix: Tensor  # [outputs, inputs]
    bias: Tensor | None = None


def linear(x: Tensor, weights: Weights, norm: Norm | None, epilogue: Epilogue | None) -> Tensor:
    """Give `epilogue(norm(x) @ matrix.T + bias)` for a contiguous `x` of [tokens, inputs]."""
    if norm is not None:
        x = normalize(x, norm, None)
    product = _multiply(x, weights)
    return product if epilogue is None else epilogue(product)


def _multiply(x: Tensor, weights: Weights) -> Tensor:
    outputs, inputs = weights.matrix.shape
    if len(x) > _FEW_TOKENS or weights.bias is not None or not x.is_cpu:
        return F.linear(x, weights.matrix, weights.bias)
    # For few tokens, CPU BLAS runs on one core and repacks the weights. As the left operand they
    # are streamed instead, and a batch of slices gives every core its share.
    slices = math.gcd(outputs, torch.get_num_threads())
    product = torch.bmm(weights.matrix.view(slices, -1, inputs), x.T.expand(slices, -1, -1))
    return product.view(outputs, -1).T.contiguous()
