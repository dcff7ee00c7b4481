"""What can follow a matrix product: a residual, the gated activation, or rope with the KV write.

Calling an epilogue on the product, [tokens, width], is its PyTorch form.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from twinpod_kernels.batch import Batch


@dataclass(frozen=True, slots=True)
class Residual:
    """Adds the product to `stream`, in place, and gives `stream`."""

    stream: Tensor

    def __call__(self, product: Tensor) -> Tensor:
        return self.stream.add_(product)


@dataclass(frozen=True, slots=True)
class Gate:
    """Gives SiLU of the product's left half, times its right half."""

    def __call__(self, product: Tensor) -> Tensor:
        gate, up = product.chunk(2, dim=-1)
        return F.silu(gate) * up


@dataclass(frozen=True, slots=True)
class RopeAndCache:
    """Reads the product as query, key and value heads, and rotates the queries and keys.

    Keys and values go to their slots in the cache. Gives the queries, [tokens, heads, head_size].
    """

    table: Tensor  # [positions, head_size] float32: the cosines, then the sines
    cache: Tensor  # [2, kv_heads, slots, head_size]: the keys, then the values
    batch: Batch

    def __call__(self, product: Tensor) -> Tensor:
        _, kv_heads, _, head_size = self.cache.shape
        heads = product.unflatten(1, (-1, head_size))
        cos, sin = self.table.index_select(0, self.batch.positions)[:, None].chunk(2, dim=-1)
        left, right = heads[:, :-kv_heads].chunk(2, dim=-1)
        heads[:, :-kv_heads] = torch.cat((left * cos - right * sin, right * cos + left * sin), -1)
        keys_and_values = heads[:, -2 * kv_heads :].transpose(0, 1)
        self.cache.flatten(0, 1)[:, self.batch.slots] = keys_and_values
        return heads[:, : -2 * kv_heads]


Epilogue = Residual | Gate | RopeAndCache
