"""A linear layer on the GPU: one fused kernel for few tokens, and cuBLAS for many."""

import torch.nn.functional as F
from torch import Tensor

from twinpod_kernels import epilogue_triton
from twinpod_kernels.epilogue import Epilogue, Residual
from twinpod_kernels.launch_triton import current_gpu
from twinpod_kernels.linear import Weights
from twinpod_kernels.norm import Norm
from twinpod_kernels.norm_triton import normalize
from twinpod_kernels.product_tiles import choose_tile
from twinpod_kernels.product_triton import fused_product


def linear(x: Tensor, weights: Weights, norm: Norm | None, epilogue: Epilogue | None) -> Tensor:
    outputs, inputs = weights.matrix.shape
    tile = choose_tile(len(x), outputs, inputs, x.element_size(), current_gpu())
    if norm is not None and not (tile and tile.tokens == 1 and norm.bias is None):
        x, norm = normalize(x, norm, None), None
    if tile:
        return fused_product(x, weights, norm, epilogue, tile)
    if isinstance(epilogue, Residual) and weights.bias is None:
        return epilogue.stream.addmm_(x, weights.matrix.T)
    product = F.linear(x, weights.matrix, weights.bias)
    return product if epilogue is None else epilogue_triton.apply(epilogue, product)
