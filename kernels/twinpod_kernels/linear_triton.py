"""A linear layer on the GPU: one fused kernel for few tokens, and a library's product for many."""

import torch
import torch.nn.functional as F
from torch import Tensor

from twinpod_kernels import epilogue_triton
from twinpod_kernels.epilogue import Epilogue, Residual
from twinpod_kernels.launch_triton import current_gpu
from twinpod_kernels.linear import Weights
from twinpod_kernels.norm import Norm
from twinpod_kernels.norm_triton import normalize
from twinpod_kernels.product_tiles import choose_quantized_tile, choose_tile
from twinpod_kernels.product_triton import fused_product
from twinpod_kernels.quantized import FP8, Quantized
from twinpod_kernels.quantized_triton import quantize_tokens, widen


def linear(x: Tensor, weights: Weights, norm: Norm | None, epilogue: Epilogue | None) -> Tensor:
    matrix, sizes = weights.matrix, (len(x), *weights.matrix.shape, x.element_size())
    if isinstance(matrix, Tensor):
        tile = choose_tile(*sizes, current_gpu())
    else:
        tile = choose_quantized_tile(*sizes, current_gpu(), not _multiplies_in_fp8(x, matrix))
    if norm is not None and not (tile and tile.tokens == 1 and norm.bias is None):
        x, norm = normalize(x, norm, None), None
    if tile:
        return fused_product(x, weights, norm, epilogue, tile)

    if isinstance(matrix, Quantized) and _multiplies_in_fp8(x, matrix):
        product = _fp8_product(x, matrix, weights.bias)
    else:
        matrix = matrix if isinstance(matrix, Tensor) else widen(matrix, x.dtype)
        if isinstance(epilogue, Residual) and weights.bias is None:
            return epilogue.stream.addmm_(x, matrix.T)
        product = F.linear(x, matrix, weights.bias)
    return product if epilogue is None else epilogue_triton.apply(epilogue, product)


def _multiplies_in_fp8(x: Tensor, matrix: Quantized) -> bool:
    """These are PyTorch's conditions."""
    outputs, inputs = matrix.shape
    fits = matrix.group == inputs and outputs % 16 == inputs % 16 == 0
    return matrix.scheme == "fp8" and fits and x.dtype == torch.bfloat16 and current_gpu().fast_fp8


def _fp8_product(x: Tensor, matrix: Quantized, bias: Tensor | None) -> Tensor:
    """Tensor cores are twice as fast when both sides are in FP8, so the tokens are rounded too."""
    tokens = quantize_tokens(x)
    operands = tokens.codes.view(FP8), matrix.codes.view(FP8).T, tokens.scales, matrix.scales.T
    return torch._scaled_mm(*operands, bias, out_dtype=x.dtype, use_fast_accum=True)
