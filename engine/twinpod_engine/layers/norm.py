"""Normalization layers."""

from torch import Tensor

from twinpod_engine.layers.layer import Layer
from twinpod_engine.layers.setup import ModelSetup
from twinpod_kernels.norm import Norm


class RMSNorm(Layer):
    def __init__(self, setup: ModelSetup, width: int, epsilon: float) -> None:
        super().__init__()
        self.kernels = setup.kernels
        self.weight = setup.parameter(width)
        self.operands = Norm(self.weight, epsilon)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.kernels.normalize(x, self.operands, residual)


class LayerNorm(RMSNorm):
    def __init__(self, setup: ModelSetup, width: int, epsilon: float) -> None:
        super().__init__(setup, width, epsilon)
        self.bias = setup.parameter(width)
        self.operands = Norm(self.weight, epsilon, self.bias)
