"""A latent layer as arguments of a kernel, and the loads that all of its kernels make."""

from typing import NamedTuple

import triton
import triton.language as tl

from twinpod_kernels.attention.kv_cache import FP8_CACHE, PagedCache
from twinpod_kernels.attention.online_softmax_triton import LOG2_E
from twinpod_kernels.batch import Batch
from twinpod_kernels.latent.reference import LatentOperands


class Layer(NamedTuple):
    pages: tl.tensor
    page_table: tl.tensor
    rows: tl.tensor
    positions: tl.tensor
    rope_table: tl.tensor
    query_scales: "tl.tensor | None"
    cache_scales: "tl.tuple | None"  # of rope keys and of latents, for a cache in FP8
    HEADS: tl.constexpr
    NOPE: tl.constexpr
    ROPE: tl.constexpr
    RANK: tl.constexpr
    VALUE: tl.constexpr
    INTERLEAVED: tl.constexpr
    SCALE: tl.constexpr
    PAGE_SIZE: tl.constexpr
    PAGE_LINES: tl.constexpr
    PAGES_STRIDE: tl.constexpr


def as_argument(layer: LatentOperands, cache: PagedCache, batch: Batch) -> Layer:
    geometry, table = cache.geometry, cache.page_table
    sizes = len(layer.up), layer.nope_size, layer.rope_size, layer.rank, layer.value_size
    paging = geometry.page_size, geometry.page_lines, table.stride(0)
    return Layer(
        *(cache.pages, table, batch.rows, batch.positions, layer.rope_table, layer.query_scales),
        tuple(layer.cache_scales) if cache.pages.dtype == FP8_CACHE else None,
        *map(tl.constexpr, (*sizes, layer.interleaved, layer.scale, *paging)),
    )


@triton.jit
def columns(WIDTH: tl.constexpr) -> tl.tensor:
    """Give [1, width], padded for `tl.dot`."""
    return tl.arange(0, max(triton.next_power_of_2(WIDTH), 16))[None, :]


@triton.jit
def load_rows(starts: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Load a vector from each pointer, padded with zeros."""
    return tl.load(starts[:, None] + columns(WIDTH), columns(WIDTH) < WIDTH, 0)


@triton.jit
def store_rows(starts: tl.tensor, cells: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> None:
    tl.store(starts[:, None] + columns(WIDTH), cells, live[:, None] & (columns(WIDTH) < WIDTH))


@triton.jit
def load_rotated(
    layer: Layer, starts: tl.tensor, tokens: tl.tensor, dims: "tl.tensor | None" = None
) -> tl.tensor:
    """Load these tokens' rope parts, and give them rotated, in float32.

    A kernel in Gluon passes the columns as `dims`, since its tensors must name their layouts.
    """
    HALF: tl.constexpr = layer.ROPE // 2
    if dims is None:
        dims = columns(layer.ROPE)
    if layer.INTERLEAVED:
        pairs, is_first, partners = dims // 2, dims % 2 == 0, dims ^ 1
    else:
        pairs, is_first, partners = dims % HALF, dims < HALF, (dims + HALF) % layer.ROPE
    inside = dims < layer.ROPE
    angles = layer.rope_table + tl.load(layer.positions + tokens)[:, None] * layer.ROPE + pairs
    cos, sin = tl.load(angles, inside, 0.0), tl.load(angles + HALF, inside, 0.0)
    others = tl.load(starts[:, None] + partners, inside, 0.0)
    own = tl.load(starts[:, None] + dims, inside, 0.0)
    return own * cos + others * tl.where(is_first, -sin, sin)


@triton.jit
def score_scales(layer: Layer, tokens: tl.tensor) -> tl.tensor:
    """Give what turns each token's scores into powers of 2."""
    scales = tl.full(tokens.shape, layer.SCALE * LOG2_E, tl.float32)
    if layer.query_scales is not None:
        scales *= tl.load(layer.query_scales + tl.load(layer.positions + tokens))
    return scales
