"""A linear layer with a norm before it and an epilogue after it. This composition defines it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from twinpod_kernels.epilogue import Epilogue
from twinpod_kernels.norm import Norm, normalize
from twinpod_kernels.quantized import Quantized, widen

# In float32, F.linear calls MKL, which on an AMD processor takes twice as long as oneDNN.
_HAS_ONEDNN = torch.backends.mkldnn.is_available()


@dataclass(frozen=True, slots=True)
class Weights:
    matrix: Tensor | Quantized  # [outputs, inputs]
    bias: Tensor | None = None


def linear(x: Tensor, weights: Weights, norm: Norm | None, epilogue: Epilogue | None) -> Tensor:
    """Give `epilogue(norm(x) @ matrix.T + bias)` for a contiguous `x` of [tokens, inputs]."""
    if norm is not None:
        x = normalize(x, norm, None)
    matrix = widen(weights.matrix, x.dtype)
    if _HAS_ONEDNN and x.is_cpu and x.dtype == torch.float32:
        product = torch.ops.mkldnn._linear_pointwise(x, matrix, weights.bias, "none", [], "")
    else:
        product = F.linear(x, matrix, weights.bias)
    return product if epilogue is None else epilogue(product)
