"""Attention over packed requests, in PyTorch. It reads a Batch's tokens, and ignores its work."""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from twinpod_kernels.batch import Batch


def attend_to_cache(queries: Tensor, cache: Tensor, batch: Batch, window: int | None) -> Tensor:
    """Each token attends to its request's cached tokens, up to itself and `window` at most.

    `queries` is [tokens, heads, head_size], as is the result, and `cache` is
    [2, kv_heads, slots, head_size]. The cache holds this step's keys and values already.
    """
    out = queries.new_empty(queries.shape)
    for block in _blocks(batch, window):
        gathered = cache.index_select(2, block.slots.flatten()).unflatten(2, block.slots.shape)
        keys, values = gathered.transpose(1, 2)
        out[block.tokens] = F.scaled_dot_product_attention(
            queries[block.tokens].transpose(1, 2), keys, values, block.visible, enable_gqa=True
        ).transpose(1, 2)
    return out


def attend_both_ways(queries: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
    """Each token attends to all of its request, which is whole in the batch.

    The three inputs are [tokens, heads, head_size], and are slices of one tensor.
    """
    out = queries.new_empty(queries.shape)
    for tokens in _requests(batch):
        span = slice(tokens.start, tokens.stop)
        heads_first = (x[None, span].transpose(1, 2) for x in (queries, keys, values))
        out[span] = F.scaled_dot_product_attention(*heads_first)[0].transpose(0, 1)
    return out


@dataclass(frozen=True)
class _Block:
    """Requests that attend in one call."""

    tokens: Tensor  # [requests, queries]
    slots: Tensor  # [requests, keys]
    visible: Tensor  # [requests, 1, queries, keys]


def _requests(batch: Batch) -> list[range]:
    counts = batch.rows.unique_consecutive(return_counts=True)[1]
    ends = counts.cumsum(0).tolist()
    return [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]


@lru_cache(maxsize=2)  # every layer of a step asks the same
def _blocks(batch: Batch, window: int | None) -> list[_Block]:
    """Group requests by query count and by context length, so that padding at most doubles it."""
    positions = batch.positions.tolist()
    alike: dict[tuple[int, int], list[range]] = defaultdict(list)
    for tokens in _requests(batch):
        alike[len(tokens), max(positions[tokens[-1]], 63).bit_length()].append(tokens)
    device = batch.rows.device
    return [_block(torch.tensor(group, device=device), batch, window) for group in alike.values()]


def _block(tokens: Tensor, batch: Batch, window: int | None) -> _Block:
    positions = batch.positions[tokens]
    reach = window or int(positions.max()) + 1
    first, last = (positions[:, :1] - reach + 1).clamp(min=0), positions[:, -1:]
    keys = first + torch.arange(int((last - first).max()) + 1, device=tokens.device)
    distance = positions[:, None, :, None] - keys[:, None, None, :]
    # Padding repeats the last key: an unwritten slot could hold a NaN, which no mask hides.
    keys = keys.minimum(last)
    pages = batch.page_table[batch.rows[tokens[:, :1]], keys // batch.page_size]
    slots = pages * batch.page_size + keys % batch.page_size
    return _Block(tokens, slots, visible=(distance >= 0) & (distance < reach))
