"""The gated delta net: linear attention that forgets, and corrects what it recalls for a key."""

from torch import Tensor

from twinpod_engine.layers.gathered import GatheredProjection, Runs
from twinpod_engine.layers.norm import RMSNorm
from twinpod_engine.layers.scan import CausalConvolution, ScanLayer
from twinpod_engine.layers.setup import ModelSetup
from twinpod_kernels.attention.spec import LayerView
from twinpod_kernels.batch import Batch
from twinpod_kernels.recurrent.gates import GatedNorm
from twinpod_kernels.recurrent.reference import ScanShape


class GateProjection(GatheredProjection):
    """Its few rows are never quantized. Quantized checkpoints spare them too."""

    is_quantizable = False


class GatedDeltaNet(ScanLayer):
    def __init__(self, setup: ModelSetup, whole: ScanShape, epsilon: float) -> None:
        super().__init__(setup, whole, has_skips=False)
        keys, _, values = whole.widths
        channels = self.own(keys), self.own(keys, keys), self.own(values, 2 * keys)
        self.qkvz, self.gates = self.build_projections(setup, channels)
        self.convolution = CausalConvolution(setup, sum(whole.widths), channels, bias=False)
        self.norm = RMSNorm(setup, whole.value_size, epsilon)
        self.gated_norm = GatedNorm(self.norm.weight, epsilon, whole.value_size, gates_first=False)

    def build_projections(
        self, setup: ModelSetup, channels: Runs
    ) -> tuple[GatheredProjection, GateProjection]:
        """One gives queries, keys, values and the output's gate, and the other betas and steps."""
        width, heads, values = setup.config.hidden_size, self.whole.heads, self.whole.widths[2]
        qkvz = GatheredProjection(setup, width, sum(self.whole.widths), values)
        qkvz.gather_outputs(channels, [self.own(values)])
        gates = GateProjection(setup, width, heads, heads)
        gates.gather_outputs([self.own(heads)], [self.own(heads)])
        return qkvz, gates

    def forward(self, x: Tensor, norm: RMSNorm | None, batch: Batch, view: LayerView) -> Tensor:
        if norm is not None and len(x) > 1:  # For one token, each GEMV fuses it.
            x, norm = norm(x), None
        # The large GEMM goes first, so that it starts on its weights during the block before.
        qkv, gate = self.qkvz(x, batch, norm=norm).tensor_split([sum(self.shape.widths)], 1)
        betas, steps = self.gates(x, batch, norm=norm).chunk(2, 1)
        return self.mix(qkv, gate, steps, betas, view)
