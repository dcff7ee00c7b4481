"""Attention layers. Each ends at the heads' outputs; the model projects those."""

from torch import Tensor, nn

from twinpod_engine.layers.linear import Linear
from twinpod_engine.layers.norm import RMSNorm
from twinpod_engine.layers.setup import ModelSetup
from twinpod_kernels.attention_work import HeadShape
from twinpod_kernels.batch import Batch
from twinpod_kernels.epilogue import RopeAndCache


class CausalAttention(nn.Module):
    """Grouped-query attention with rope. It needs a KV cache of its `shape`."""

    def __init__(
        self, setup: ModelSetup, shape: HeadShape, rope: Tensor, window: int | None, bias: bool
    ) -> None:
        super().__init__()
        self.kernels, self.shape, self.rope, self.window = setup.kernels, shape, rope, window
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        self.qkv = Linear(setup, setup.config.hidden_size, queries, keys, keys, bias=bias)

    def forward(self, x: Tensor, norm: RMSNorm, batch: Batch, cache: Tensor) -> Tensor:
        table, places = batch.own_rope or (self.rope, batch)
        queries = self.qkv(x, norm=norm, then=RopeAndCache(table, cache, places))
        return self.kernels.attend_to_cache(queries, cache, batch, self.window).flatten(1)


class BidirectionalAttention(nn.Module):
    def __init__(self, setup: ModelSetup, shape: HeadShape) -> None:
        super().__init__()
        self.kernels, self.shape = setup.kernels, shape
        width = shape.heads * shape.head_size
        self.qkv = Linear(setup, width, width, width, width, bias=True)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        queries, keys, values = self.qkv(x).unflatten(1, (3, self.shape.heads, -1)).unbind(1)
        return self.kernels.attend_both_ways(queries, keys, values, batch).flatten(1)
