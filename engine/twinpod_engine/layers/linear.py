"""The one seam for matrix products, and the embedding table that can double as one."""

from collections.abc import Sequence

from torch import Tensor

from twinpod_engine.layers.layer import Layer
from twinpod_engine.layers.norm import RMSNorm
from twinpod_engine.layers.setup import ModelSetup
from twinpod_kernels.batch import Batch
from twinpod_kernels.epilogue import Epilogue, Residual
from twinpod_kernels.linear import Weights
from twinpod_kernels.lora import LowRank


class Matrix(Layer):
    """One or more projections of the same input, side by side."""

    def __init__(self, setup: ModelSetup, inputs: int, *outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.kernels = setup.kernels
        self.outputs = outputs
        self.weight = setup.parameter(sum(outputs), inputs)
        self.bias = setup.parameter(sum(outputs)) if bias else None
        self.operands = Weights(self.weight, self.bias)

    def parts(self, parameter: Tensor) -> Sequence[Tensor]:
        return parameter.split_with_sizes(self.outputs)


class Linear(Matrix):
    def forward(
        self, x: Tensor, *, norm: RMSNorm | None = None, then: Epilogue | None = None
    ) -> Tensor:
        """Naming the norm and the epilogue here lets the kernels fuse them where that pays."""
        return self.kernels.linear(x, self.operands, None if norm is None else norm.operands, then)


class Projection(Matrix):
    """A linear layer that LoRA can adapt. A step with no adapter runs it as a `Linear`."""

    update: LowRank | None = None

    def forward(
        self, x: Tensor, batch: Batch, *, norm: RMSNorm | None = None, then: Epilogue | None = None
    ) -> Tensor:
        if batch.adapters is None:
            return self.kernels.linear(
                x, self.operands, None if norm is None else norm.operands, then
            )
        assert self.update is not None
        x = norm.forward(x) if norm else x
        # A sum can come first. Any other epilogue must wait for the update.
        early, late = (then, None) if isinstance(then, Residual) else (None, then)
        out = self.kernels.linear(x, self.operands, None, early)
        self.kernels.add_low_rank(out, x, self.update, batch.adapters)
        return out if late is None else self.kernels.finish(late, out)


class EmbeddingTable(Linear):
    """Called as a layer, it gives logits, which is what tied embeddings are."""

    def look_up(self, ids: Tensor) -> Tensor:
        return self.weight.index_select(0, ids)
