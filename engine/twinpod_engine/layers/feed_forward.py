"""Feed-forward layers. Each adds its result to the residual stream, in place."""

from torch import Tensor, nn

from twinpod_engine.layers.linear import Linear
from twinpod_engine.layers.norm import RMSNorm
from twinpod_engine.layers.setup import ModelSetup
from twinpod_kernels.epilogue import Gate, Residual


class GatedFeedForward(nn.Module):
    def __init__(self, setup: ModelSetup, width: int, inner: int, bias: bool) -> None:
        super().__init__()
        self.gate_up = Linear(setup, width, inner, inner, bias=bias)
        self.down = Linear(setup, inner, width, bias=bias)

    def forward(self, stream: Tensor, norm: RMSNorm) -> None:
        self.down(self.gate_up(stream, norm=norm, then=Gate()), then=Residual(stream))
