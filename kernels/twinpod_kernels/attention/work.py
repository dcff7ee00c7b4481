"""Cuts a step's attention into work items on the host, so that one CUDA graph serves any step.

A *tile* is a run of tokens that read the same keys, and fills the tensor cores: part of a prompt,
as in FlashAttention, or decoding requests over the prefix that they share, as in cascade attention.
A *split* is one decoding token over one part of its own keys, as in flash-decoding. Where several
items serve one token, each leaves a *partial* result, and the token's last split to finish merges
them. An item of zeros is padding.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# first token, token count, first key, end of keys, first partial, partials between two tokens
TILE_FIELDS = 6
# token, part, part count, first key, first shared partial, shared partial count
SPLIT_FIELDS = 6

_ALIGNMENT = 64  # a shared prefix is cut between whole blocks of keys
_PROGRAMS = 256  # enough to fill a large GPU
_OVERSUBSCRIPTION = 4  # Splits gain nothing past this multiple of what fills the GPU.
_NO_SPLITS = np.empty((0, SPLIT_FIELDS), np.int32)


@dataclass(frozen=True, slots=True)
class HeadShape:
    heads: int
    kv_heads: int
    head_size: int
    element_size: int

    @property
    def group(self) -> int:
        """The query heads that read one KV head."""
        return self.heads // self.kv_heads

    @property
    def large_heads(self) -> bool:
        """Whether a head is so many bytes that fewer must be held at a time."""
        return self.head_size * self.element_size > 256

    @property
    def tile_rows(self) -> int:
        """The query vectors in a tile. Their results must fit in registers."""
        if self.element_size == 2:
            most = 128 if self.head_size <= 256 else 64
        else:
            most = 128 if self.head_size <= 64 else 32 if self.head_size <= 256 else 16
        return max(most, 1 << (self.group - 1).bit_length())

    @property
    def tile_tokens(self) -> int:
        return self.tile_rows // self.group

    @property
    def fewest_keys(self) -> int:
        """A shorter part costs more to merge than it saves."""
        return 256

    @property
    def items_to_fill_gpu(self) -> int:
        return max(_PROGRAMS // self.kv_heads, 1)

    def spare_splits(self, tokens: int) -> int:
        """How many more splits than decoding tokens a step can have.

        It grows with the batch, or a long context would stay whole and finish after all the others.
        """
        fewest = self.items_to_fill_gpu
        return min(max(tokens, fewest), _OVERSUBSCRIPTION * fewest)

    @property
    def shared_tiles(self) -> int:
        """Shared prefixes are cut into parts until they make this many tiles."""
        return max(self.items_to_fill_gpu // 2, 1)

    def partial_count(self, split_count: int) -> int:
        """Shared partials come first, and the last `split_count` belong to the splits."""
        return 2 * split_count + self.shared_tiles * self.tile_tokens


@dataclass(frozen=True, slots=True)
class LatentShape(HeadShape):
    """One wide KV head. A tile takes several programs, and a program fills a multiprocessor."""

    @property
    def tile_rows(self) -> int:
        return 128 * self.heads

    @property
    def fewest_keys(self) -> int:
        return 64

    @property
    def items_to_fill_gpu(self) -> int:
        return max(_PROGRAMS // 2 // -(-self.heads // 64), 1)

    @property
    def shared_tiles(self) -> int:
        return min(max(2 * _PROGRAMS // self.heads, 1), 16)


@dataclass(frozen=True, slots=True)
class AttentionWork:
    tiles: NDArray[np.int32]
    splits: NDArray[np.int32]


@dataclass(frozen=True)
class Cutter:
    """Says where a range of keys is cut into parts. This one makes them equal."""

    shape: HeadShape
    window: int | None

    def cut_prefix(self, length: int, most_parts: int) -> list[int]:
        """Give the edges of a shared prefix's parts. The tiles cover it up to the last."""
        parts = max(min(most_parts, length // self.shape.fewest_keys), 1)
        units = length // _ALIGNMENT
        return [*(units * part // parts * _ALIGNMENT for part in range(parts)), length]

    def splits(self, lengths: NDArray[np.int64], shared: NDArray[np.int32]) -> NDArray[np.int32]:
        """All of a token's splits name its first key, and the kernel divides the rest.

        The count of parts is the nearest, so that contexts of one length use every share.
        """
        keys = (lengths.clip(max=self.window) if self.window else lengths) - shared[:, 0]
        shares = self.shape.spare_splits(len(keys))
        part_keys = max(-(-int(keys.sum()) // shares), 1)
        parts = np.minimum((keys + part_keys // 2) // part_keys, keys // self.shape.fewest_keys)
        return list_splits(keys, np.maximum(parts, 1), shared)


def plan_attention(
    counts: Sequence[int],
    lengths: Sequence[int],
    decode_count: int,
    shared_prefixes: Sequence[tuple[int, int, int]],
    shape: HeadShape,
    window: int | None = None,
    cutting: type[Cutter] = Cutter,
) -> AttentionWork:
    """Request i has `counts[i]` tokens in the step, and `lengths[i]` in all, or fewer.

    The first `decode_count` requests have one token each. A shared prefix is (first request,
    request count, length), among those. Long items come first, and short ones fill the last gaps.
    """
    keys, cutter = np.fromiter(lengths, np.int64, decode_count), cutting(shape, window)
    if window is not None:
        # Past the window, the members read different keys, and each has freed pages of the prefix.
        shared_prefixes = [p for p in shared_prefixes if keys[p[0] : p[0] + p[1]].max() <= window]
    shared = np.zeros((decode_count, 3), np.int32)  # first key, first partial, partial count
    tiles = _shared_tiles(shared_prefixes, cutter, shared)
    key_counts = [end - start for _, _, start, end, _, _ in tiles]
    token, size = decode_count, shape.tile_tokens
    for count, length in zip(counts[decode_count:], lengths[decode_count:], strict=True):
        for start in range(0, count, size):
            tiles.append((token + start, min(size, count - start), 0, length, 0, 0))
        key_counts += range(length - count, length, size)
        token += count
    items = np.array(tiles, np.int32).reshape(-1, TILE_FIELDS)
    return AttentionWork(
        tiles=items[np.argsort(key_counts)[::-1]] if tiles else items,
        splits=cutter.splits(keys, shared) if decode_count else _NO_SPLITS,
    )


def _shared_tiles(
    prefixes: Sequence[tuple[int, int, int]], cutter: Cutter, shared: NDArray[np.int32]
) -> list[tuple[int, ...]]:
    """Also notes in `shared`, for each token, what the tiles cover and where their partials go."""
    tiles: list[tuple[int, ...]] = []
    shape = cutter.shape
    uncut = sum(-(-count // shape.tile_tokens) for _, count, _ in prefixes)
    partial = 0
    for first, count, length in prefixes:
        cuts = cutter.cut_prefix(length, max(shape.shared_tiles // uncut, 1))
        parts, members = len(cuts) - 1, shared[first : first + count]
        members[:] = (cuts[-1], partial, parts)
        members[:, 1] += np.arange(count, dtype=np.int32) * parts
        for start in range(0, count, shape.tile_tokens):
            tokens = (first + start, min(shape.tile_tokens, count - start))
            for part in range(parts):
                keys = cuts[part : part + 2]
                tiles.append((*tokens, *keys, partial + start * parts + part, parts))
        partial += count * parts
    return tiles


def list_splits(
    keys: NDArray[np.int64], parts: NDArray[np.int64], shared: NDArray[np.int32]
) -> NDArray[np.int32]:
    """Each token has these keys of its own, in these parts. A token's splits are adjacent."""
    order = np.argsort(-keys // parts, kind="stable")
    splits = np.zeros((len(keys), SPLIT_FIELDS), np.int32)
    splits[:, 0], splits[:, 2], splits[:, 3:] = np.arange(len(keys)), parts, shared
    tokens = order.repeat(parts := parts[order])
    splits = splits.take(tokens, 0)
    if len(tokens) > len(keys):
        splits[:, 1] = np.arange(len(tokens)) - (parts.cumsum() - parts).repeat(parts)
    return splits
