"""Latent attention in PyTorch.

A token's cache line is its *latent*, and then a *rope key* that all heads share. A head's key is an
up-projection of the latent, followed by the rope key. Its value is another up-projection.

Neither has to be computed. In the *absorbed* form, the keys' projection is applied to the query,
and the values' to the result, so this is multi-query attention whose values are a part of its keys.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from twinpod_kernels.attention.kv_cache import FP8_CACHE, UNSCALED, CacheScales, PagedCache
from twinpod_kernels.attention.spec import WorkList
from twinpod_kernels.batch import Batch
from twinpod_kernels.lora.reference import LoraWeights
from twinpod_kernels.norm import Norm
from twinpod_kernels.norm.reference import normalize
from twinpod_kernels.quantization.reference import FP8, to_fp8


@dataclass(frozen=True, slots=True, kw_only=True)
class LatentOperands:
    """All of a layer that the kernels read."""

    up: Tensor  # [heads, nope + value, rank] each head's key without its rope part, then its value
    nope_size: int
    lora: LoraWeights | None = None  # of `up`, for a batch with adapters
    norm: Norm  # of the latent
    query_norm: Norm | None  # of the query's own latent, if it has one
    rope_table: Tensor  # [positions, rope] float32: the cosines, then the sines
    interleaved: bool  # whether rope pairs neighbours, and not a vector's two halves
    scale: float  # of the scores
    query_scales: Tensor | None = None  # [positions, 1, 1]
    cache_scales: CacheScales = UNSCALED  # in FP8: `key` of the rope key, `value` of the latent

    @property
    def rank(self) -> int:
        return self.up.shape[2]

    @property
    def rope_size(self) -> int:
        return self.rope_table.shape[1]

    @property
    def value_size(self) -> int:
        return self.up.shape[1] - self.nope_size


class Compressed(NamedTuple):
    """A step's own tokens, normalized and rotated."""

    queries: Tensor  # [tokens, width] their latents, or with no `query_norm` the heads themselves
    latents: Tensor  # [tokens, rank]
    rope_keys: Tensor  # [tokens, rope]


def write_latents(
    projected: Tensor, layer: LatentOperands, cache: PagedCache, batch: Batch
) -> Compressed:
    """Take [tokens, queries + rank + rope], and put the last two parts in the step's slots."""
    cuts = -layer.rank - layer.rope_size, -layer.rope_size
    queries, latents, rope_keys = projected.tensor_split(cuts, 1)
    if layer.query_norm is not None:
        queries = normalize(queries, layer.query_norm, None)
    latents = normalize(latents, layer.norm, None)
    rope_keys = _rotated(rope_keys[:, None], layer, batch.positions)[:, 0]
    lines = torch.cat((latents, rope_keys), 1)
    if cache.pages.dtype == FP8_CACHE:
        lines = to_fp8(lines / _line_scales(layer))
    page_size = cache.geometry.page_size
    cache.pages[cache.slots // page_size, 0, 0, cache.slots % page_size] = lines
    return Compressed(queries, latents, rope_keys)


def latent_attention(
    queries: Tensor,
    own: Compressed,
    layer: LatentOperands,
    cache: PagedCache,
    batch: Batch,
    work: WorkList,
) -> Tensor:
    """From [tokens, heads, nope + rope], not yet rotated, to [tokens, heads, value].

    Each token attends to its request's cached tokens, up to itself. The cache holds `own` already.
    """
    still, turning = queries.tensor_split((layer.nope_size,), 2)
    absorbed = _project("thn,hnr->thr", still, slice(layer.nope_size), layer, batch)
    absorbed = torch.cat((absorbed, _rotated(turning, layer, batch.positions)), 2)
    if layer.query_scales is not None:
        absorbed *= layer.query_scales.index_select(0, batch.positions)
    rows, counts = (each.tolist() for each in batch.rows.unique_consecutive(return_counts=True))
    requests = zip(absorbed.split(counts), batch.positions.split(counts), rows, strict=True)
    attended = torch.cat([_attend(*request, layer, cache) for request in requests])
    return _project("thr,hvr->thv", attended, slice(layer.nope_size, None), layer, batch)


def _project(equation: str, x: Tensor, rows: slice, layer: LatentOperands, batch: Batch) -> Tensor:
    """Multiply by these rows of each head's up-projection, as each token's adapter changes it."""
    out = torch.einsum(equation, x, layer.up[:, rows]).contiguous()
    if batch.adapters is not None and (lora := layer.lora) is not None:
        for slot in set(batch.adapters.tolist()) - {-1}:
            if rank := int(lora.ranks[slot]):
                change = (lora.b[slot, :, :rank] @ lora.a[slot, 0, :rank]).view_as(layer.up)
                tokens = batch.adapters == slot
                out[tokens] += torch.einsum(equation, x[tokens], change[:, rows])
    return out


def _attend(
    queries: Tensor, positions: Tensor, row: int, layer: LatentOperands, cache: PagedCache
) -> Tensor:
    """Give the weighted sums of latents for one request's absorbed queries."""
    (count, heads, _), length = queries.shape, int(positions[-1]) + 1
    pages = cache.page_table[row, : -(-length // cache.geometry.page_size)]
    lines = cache.pages.index_select(0, pages).flatten(0, 3)[:length]
    if lines.dtype == FP8_CACHE:
        lines = (lines.view(FP8).float() * _line_scales(layer)).to(queries.dtype)
    visible = torch.arange(length, device=lines.device) <= positions[:, None]
    # A lone token's heads pass for queries, and read the lines once. Values are as wide as keys
    # here, which PyTorch's fused kernel needs. Heads go in the batch's axis: where they share keys
    # by a stride of zero, its CUDA kernel is wrong for a last block of one query.
    grouped = (queries if count == 1 else queries.transpose(0, 1))[:, None]
    lines = lines.expand(*grouped.shape[:2], -1, -1)
    out = F.scaled_dot_product_attention(grouped, lines, lines, visible, scale=layer.scale)
    return out[:, 0].transpose(0, 1).reshape(count, heads, -1)[..., : layer.rank]


def _rotated(heads: Tensor, layer: LatentOperands, positions: Tensor) -> Tensor:
    """Apply rope to [tokens, heads, rope]."""
    cos, sin = layer.rope_table.index_select(0, positions)[:, None].chunk(2, 2)
    axis, pairs = (3, (-1, 2)) if layer.interleaved else (2, (2, -1))
    x, y = heads.unflatten(2, pairs).unbind(axis)
    return torch.stack((x * cos - y * sin, y * cos + x * sin), axis).flatten(2).type_as(heads)


def _line_scales(layer: LatentOperands) -> Tensor:
    scales = layer.cache_scales
    return layer.rope_table.new_tensor([scales.value] * layer.rank + [scales.key] * layer.rope_size)
