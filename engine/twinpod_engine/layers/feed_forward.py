"""Feed-forward layers. Each adds its result to the residual stream, in place."""

from torch import Tensor, nn

from twinpod_engine.layers.linear import Linear
from twinpod_engine.layers.norm import RMSNorm
from twinpod_engine.layers.setup import ModelSetup
from twinpod_kernels.epilogue import Gate, Residual
from twinpod_kernels.experts import Experts


class GatedFeedForward(nn.Module):
    def __init__(self, setup: ModelSetup, width: int, inner: int, bias: bool) -> None:
        super().__init__()
        self.gate_up = Linear(setup, width, inner, inner, bias=bias)
        self.down = Linear(setup, inner, width, bias=bias)

    def forward(self, stream: Tensor, norm: RMSNorm) -> None:
        self.down(self.gate_up(stream, norm=norm, then=Gate()), then=Residual(stream))


class MixtureOfExperts(nn.Module):
    def __init__(
        self, setup: ModelSetup, width: int, inner: int, count: int, per_token: int
    ) -> None:
        super().__init__()
        self.kernels = setup.kernels
        self.router = Linear(setup, width, count)
        self.gate_up = Linear(setup, width, *[inner, inner] * count)
        self.down = Linear(setup, inner, *[width] * count)
        gate_up, down = (
            layer.weight.unflatten(0, (count, -1)) for layer in (self.gate_up, self.down)
        )
        self.experts = Experts(gate_up, down, per_token)

    def forward(self, stream: Tensor, norm: RMSNorm) -> None:
        x = norm(stream)
        self.kernels.mix_experts(x, self.router(x), self.experts, stream)
