"""What the kernels know of a step."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Batch:
    """The tokens of one step, packed end to end. A request's tokens are adjacent and in order.

    Every index is int32, on the device. Tokens that pad a batch appear in no work item, so what
    attention returns for them is undefined.
    """

    rows: Tensor  # [tokens] the row of the page table that belongs to each token's request
    positions: Tensor  # [tokens] where each token stands in its request
    slots: Tensor  # [tokens] where each token's key and value go in the cache
    page_table: Tensor  # [rows, pages]
    page_size: int
    second_segments: Tensor | None = None  # [rows] where a pair's second text begins
    adapters: Tensor | None = None  # [tokens] each token's adapter slot, or -1; None if all are
    rope_axes: Tensor | None = None  # [tokens, 3] each token's time, row and column
    # In place of the model's rope: a table, and this batch with positions that index it.
    own_rope: tuple[Tensor, "Batch"] | None = None
    tiles: Tensor  # [tiles, TILE_FIELDS] see `attention_work`
    splits: Tensor  # [splits, SPLIT_FIELDS] see `attention_work`
    outputs: Tensor | None  # [outputs] the tokens whose final states are wanted; None for all
