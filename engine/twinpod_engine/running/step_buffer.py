"""Packs the description of a step into one buffer, so that one copy uploads it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from operator import ge
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinpod_engine.device.tables import ALIGNMENT
from twinpod_engine.running.work_shapes import WorkShape
from twinpod_engine.scheduling.plan import Plan
from twinpod_kernels.attention.work import (
    SPLIT_FIELDS,
    TILE_FIELDS,
)


class Columns(NamedTuple):
    """The parts of the buffer, as arrays or as tensors."""

    rows: Any  # [tokens]
    offsets: Any  # [tokens] a token's place among its request's tokens in this step
    steps: Any  # [tokens] 1, or 0 for padding
    outputs: Any  # [outputs]
    tiles: Sequence[Any]  # for each work list, [tiles * TILE_FIELDS]
    splits: Sequence[Any]  # for each work list, [splits * SPLIT_FIELDS]

    @property
    def flat(self) -> list[Any]:
        return [*self[:4], *self.tiles, *self.splits]


@dataclass(frozen=True, kw_only=True)
class StepSize:
    tokens: int
    outputs: int | None  # None when every token is an output
    tiles: tuple[int, ...]  # for each work list
    splits: tuple[int, ...]

    def holds(self, other: "StepSize") -> bool:
        if self.outputs is None:
            outputs_fit = other.outputs is None
        else:
            outputs_fit = self.outputs >= (other.tokens if other.outputs is None else other.outputs)
        return (
            outputs_fit
            and self.tokens >= other.tokens
            and all(map(ge, self.tiles + self.splits, other.tiles + other.splits))
        )

    @cached_property
    def _spans(self) -> list[slice]:
        sizes = [self.tokens, self.tokens, self.tokens, self.outputs or 0]
        sizes += [count * TILE_FIELDS for count in self.tiles]
        sizes += [count * SPLIT_FIELDS for count in self.splits]
        starts = accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
        return [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]

    def columns(self, buffer: Any) -> Columns:
        rows, offsets, steps, outputs, *work = (buffer[span] for span in self._spans)
        return Columns(
            rows, offsets, steps, outputs, work[: len(self.tiles)], work[len(self.tiles) :]
        )

    def padding(self, spare_row: int) -> NDArray[np.int32]:
        """Give the buffer of a step that does nothing."""
        buffer = np.zeros(self._spans[-1].stop, np.int32)
        buffer[: self.tokens] = spare_row
        return buffer

    def pack(self, columns: Columns, spare_row: int) -> NDArray[np.int32]:
        """Give the buffer of a step that this size holds. Past a column's end come zeros."""
        buffer = self.padding(spare_row)
        for span, values in zip(self._spans, columns.flat, strict=True):
            if count := min(len(values), span.stop - span.start):
                buffer[span.start : span.start + count] = values[:count]
        return buffer


def describe_step(
    plan: Plan, outputs: NDArray[np.int64], shapes: Sequence[WorkShape]
) -> tuple[Columns, StepSize]:
    """`outputs` are the tokens whose final states are wanted, in the order wanted."""
    token_count = sum(plan.counts)
    places = np.arange(token_count)
    rows, offsets = np.fromiter(plan.rows, np.int32, len(plan.rows)), places[:0]
    if token_count > len(rows):
        counts = np.array(plan.counts)
        rows, offsets = rows.repeat(counts), places - (counts.cumsum() - counts).repeat(counts)
    work = [shape.cut(plan) for shape in shapes]
    columns = Columns(
        rows=rows,
        offsets=offsets,
        steps=np.ones(token_count, np.int32),
        outputs=outputs,
        tiles=[each.tiles.ravel() for each in work],
        splits=[each.splits.ravel() for each in work],
    )
    size = StepSize(
        tokens=token_count,
        outputs=None if np.array_equal(outputs, places) else max(len(outputs), 1),
        tiles=tuple(len(each.tiles) for each in work),
        splits=tuple(len(each.splits) for each in work),
    )
    return columns, size
