"""FlashAttention over a step's own tokens, whose latents are expanded into keys and values.

It goes on from what the absorbed form has made of a request's earlier tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinpod_kernels.attention.online_softmax_triton import NO_PEAK
from twinpod_kernels.attention.work import LatentShape
from twinpod_kernels.latent.absorbed_triton import TILE_STRIDE
from twinpod_kernels.latent.hopper_expanded_gluon import fits_hopper, hopper_expanded
from twinpod_kernels.latent.operands_triton import (
    Layer,
    columns,
    load_rotated,
    load_rows,
    score_scales,
    store_rows,
)
from twinpod_kernels.latent.tiling import expanded_tile
from twinpod_kernels.launch_triton import await_inputs, current_gpu, launch


def count_earlier_keys(layer: Layer, shape: LatentShape, tiles: Tensor) -> Tensor:
    """Give each prompt's token the keys that earlier steps cached. Other tokens get 1."""
    counts = torch.ones_like(layer.rows)
    launch(_count_earlier_keys, (len(tiles),), layer, tiles, counts, shape.tile_tokens)
    return counts


def expanded_attention(
    layer: Layer,
    shape: LatentShape,
    tiles: Tensor,
    queries: Tensor,
    keys: tuple[Tensor, Tensor],
    earlier: tuple[Tensor, Tensor],
    out: Tensor,
) -> None:
    """`keys` are the expanded heads, [tokens, heads, nope + value], and the rope keys.

    `earlier` is each token's count of earlier keys, and their log-sum-exp. `out` holds the result
    over those, and is updated.
    """
    if fits_hopper(queries, keys[1], out, current_gpu()):
        hopper_expanded(layer, tiles, queries, keys, earlier, out)
        return
    tile = expanded_tile(shape, keys[0].shape[1] // shape.heads, current_gpu())
    # A size such as 192 is read as 128 and 64, since `tl.dot` takes only powers of two.
    lead = 1 << (queries.shape[2] - keys[1].shape[1]).bit_length() - 1
    launch(
        _expanded_tiles,
        (shape.heads * shape.tile_tokens // tile.queries, len(tiles)),
        *(layer, tiles, queries, *keys, *earlier, out, lead, tile.queries, tile.keys),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@triton.jit
def _count_earlier_keys(
    layer: Layer, tiles: tl.tensor, counts: tl.tensor, TOKENS: tl.constexpr
) -> None:
    """One program counts for one tile: its position, less its request's tokens in front of it."""
    tile = tiles + tl.program_id(0) * TILE_STRIDE
    first_token, token_count, is_prompt = tl.load(tile), tl.load(tile + 1), tl.load(tile + 5) == 0
    row, count = tl.load(layer.rows + first_token), tl.load(layer.positions + first_token)
    for first in range(0, first_token, 2048):
        tokens = first + tl.arange(0, 2048)
        count -= tl.sum(
            (tl.load(layer.rows + tokens, tokens < first_token, -1) == row).to(tl.int32)
        )

    await_inputs()
    members = tl.arange(0, TOKENS)
    tl.store(counts + first_token + members, count, (members < token_count) & is_prompt)


@triton.jit
def _expanded_tiles(
    layer: Layer,
    tiles: tl.tensor,
    queries: tl.tensor,
    expanded: tl.tensor,
    rope_keys: tl.tensor,
    earlier_counts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    LEAD: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program attends in one head, for a run of one tile's tokens. Keys count as tokens do."""
    head, first = tl.program_id(0) % layer.HEADS, tl.program_id(0) // layer.HEADS * QUERIES
    tile = tiles + tl.program_id(1) * TILE_STRIDE
    first_token, token_count = tl.load(tile), tl.load(tile + 1)
    if (first >= token_count) | (tl.load(tile + 5) != 0):  # padding, or a shared prefix
        if tl.program_id(0) + tl.program_id(1) == 0:
            await_inputs()
        return

    REST: tl.constexpr = layer.NOPE - LEAD
    members = first + tl.arange(0, QUERIES)
    tokens = first_token + tl.minimum(members, token_count - 1)
    vectors = tokens.to(tl.int64) * layer.HEADS + head
    scales, starts = score_scales(layer, tokens), queries + vectors * (layer.NOPE + layer.ROPE)
    end = first_token + tl.minimum(first + QUERIES, token_count)

    await_inputs()
    earlier = tl.load(earlier_counts + first_token)
    start = first_token - (tl.load(layer.positions + first_token) - earlier)
    lead = load_rows(starts, LEAD)
    if REST > 0:
        rest = load_rows(starts + LEAD, REST)
    turned = load_rotated(layer, starts + layer.NOPE, tokens).to(lead.dtype)
    places, dims = out + vectors * layer.VALUE, columns(layer.VALUE)
    weighted = tl.load(places[:, None] + dims, (dims < layer.VALUE) & (earlier > 0), 0.0)
    weighted = weighted.to(tl.float32)
    peak = tl.load(log_totals + vectors, earlier > 0, NO_PEAK)
    total = tl.full((QUERIES,), 1.0, tl.float32)  # With no earlier keys, it decays to nothing.

    for block in range(start, end, KEYS):
        keys = block + tl.arange(0, KEYS)
        held = tl.minimum(keys, end - 1).to(tl.int64)
        heads = expanded + (held * layer.HEADS + head) * (layer.NOPE + layer.VALUE)
        scores = tl.dot(lead, tl.trans(load_rows(heads, LEAD)), input_precision="ieee")
        if REST > 0:
            more = tl.trans(load_rows(heads + LEAD, REST))
            scores = tl.dot(rest, more, scores, input_precision="ieee")
        shared = tl.trans(load_rows(rope_keys + held * layer.ROPE, layer.ROPE))
        scores = tl.dot(turned, shared, scores, input_precision="ieee")
        scores = tl.where(keys[None, :] <= tokens[:, None], scores * scales[:, None], float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        values = load_rows(heads + layer.NOPE, layer.VALUE)
        weighted *= decay[:, None]
        weighted = tl.dot(weights.to(values.dtype), values, weighted, input_precision="ieee")
    store_rows(places, weighted * (1 / total)[:, None], members < token_count, layer.VALUE)
