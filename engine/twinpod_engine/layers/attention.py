"""Attention layers. Each ends at the heads' outputs; the model projects those."""

from torch import Tensor, nn

from twinpod_engine.layers.linear import Linear, Projection
from twinpod_engine.layers.norm import RMSNorm
from twinpod_engine.layers.rope import query_scales
from twinpod_engine.layers.setup import ModelSetup
from twinpod_kernels.attention_work import HeadShape
from twinpod_kernels.batch import Batch
from twinpod_kernels.epilogue import RopeAndCache


class CausalAttention(nn.Module):
    """Grouped-query attention with rope. It needs a KV cache of its `shape`.

    `before_rope` maps [tokens, queries, keys and values] to the same. Rope then goes unfused.
    """

    def __init__(
        self,
        setup: ModelSetup,
        shape: HeadShape,
        rope: Tensor,
        *,
        window: int | None = None,
        bias: bool = False,
        alibi: bool = False,
        before_rope: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.kernels, self.shape, self.rope = setup.kernels, shape, rope
        self.window, self.alibi, self.before_rope = window, alibi, before_rope
        self.query_scales = query_scales(setup)
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        self.qkv = Projection(setup, setup.config.hidden_size, queries, keys, keys, bias=bias)

    def forward(self, x: Tensor, norm: RMSNorm | None, batch: Batch, cache: Tensor) -> Tensor:
        table, places = batch.own_rope or (self.rope, batch)
        rope = RopeAndCache(table, cache, places)
        if self.before_rope is None:
            queries = self.qkv(x, batch, norm=norm, then=rope)
        else:
            queries = self.kernels.finish(rope, self.before_rope(self.qkv(x, batch, norm=norm)))
        if self.query_scales is not None:
            queries *= self.query_scales.index_select(0, batch.positions)
        attended = self.kernels.attend_to_cache(queries, cache, batch, self.window, self.alibi)
        return attended.flatten(1)


class BidirectionalAttention(nn.Module):
    def __init__(self, setup: ModelSetup, shape: HeadShape) -> None:
        super().__init__()
        self.kernels, self.shape = setup.kernels, shape
        width = shape.heads * shape.head_size
        self.qkv = Linear(setup, width, width, width, width, bias=True)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        queries, keys, values = self.qkv(x).unflatten(1, (3, self.shape.heads, -1)).unbind(1)
        return self.kernels.attend_both_ways(queries, keys, values, batch).flatten(1)
