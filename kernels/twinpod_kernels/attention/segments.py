"""Cuts keys at fixed positions, so that a token's attention has the same bits in any work list.

The keys between two *cuts* are a *segment*. Each segment's softmax begins afresh, and a token's
segments are merged one by one, from the first. A program can therefore take any run of segments
that begins with the first, or one later segment, and the merging stays the same.

Segments grow with their position, so that a few dozen parts spread a context of any length over
the GPU. Under a sliding window they do not, since they would outgrow it.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from twinpod_kernels.attention.work import Cutter, list_splits

SEGMENT_KEYS = 512  # Every cut is a multiple of this. A kernel's pipeline drains at each.
CUT_BITS = 4  # Without a window, a cut has no more significant bits: 8 segments for each doubling.
_MOST_KEYS = 2**24


class SegmentCutter(Cutter):
    """Of n parts, the last n - 1 are one segment each, and the first has all before them."""

    def cut_prefix(self, length: int, most_parts: int) -> list[int]:
        cuts = _cuts(self.window is not None)
        inside = cuts[1 : cuts.searchsorted(length, "right")]
        return [0, *inside[-most_parts:].tolist()]

    def splits(self, lengths: NDArray[np.int64], shared: NDArray[np.int32]) -> NDArray[np.int32]:
        """Each split names its own first key. A length that is too high only leaves some empty."""
        cuts = _cuts(self.window is not None)
        starts = np.maximum(shared[:, 0], lengths - (self.window or _MOST_KEYS))
        keys, ends = lengths - starts, cuts.searchsorted(lengths)
        segments = ends - cuts.searchsorted(starts, "right") + 1
        shares = keys * self.shape.spare_splits(len(keys)) // max(int(keys.sum()), 1)
        splits = list_splits(keys, np.minimum(shares, segments).clip(min=1), shared)
        tokens, part, parts, first_keys = splits[:, :4].T
        splits[:, 3] = np.where(part > 0, cuts[ends[tokens] - parts + part], first_keys)
        return splits


@cache
def _cuts(has_window: bool) -> NDArray[np.int64]:
    multiples = np.arange(0, _MOST_KEYS + 1, SEGMENT_KEYS, dtype=np.int64)
    lowest_bits = multiples & -multiples
    return multiples if has_window else multiples[multiples <= lowest_bits << CUT_BITS]
