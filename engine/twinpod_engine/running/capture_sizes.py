"""The step sizes that CUDA graphs are captured at. A step is padded to the next such bucket."""

from collections.abc import Sequence

from twinpod_engine.running.step_buffer import StepSize
from twinpod_engine.running.work_shapes import WorkShape

# A larger step keeps the GPU busy for longer than Python takes to launch it.
_MOST_TOKENS = 2048
_NARROW = 1024  # A model up to this wide needs four times as many for that.
_MOST_CLIPS = 16  # Python takes 45 ms to launch Whisper large's encoder, so graphs go further.
# Each prompt in a step can leave one tile part empty. Steps with more prompts take a larger bucket.
_SPARE_TILES = 24  # for each `_MOST_TOKENS`


def capture_sizes(
    shapes: Sequence[WorkShape], most_draws: int, token_budget: int, width: int
) -> list[StepSize]:
    """Give the sizes by tokens: steps that only decode, and steps that have tiles."""
    decoding = [
        StepSize(
            tokens=tokens,
            outputs=None,
            tiles=(0,) * len(shapes),
            splits=tuple(each.most_splits(tokens) for each in shapes),
        )
        for tokens in _buckets(min(most_draws, token_budget), first=1, least_gap=16)
    ]
    tiled = [
        StepSize(
            tokens=tokens,
            outputs=min(tokens, most_draws),
            tiles=tuple(tokens // each.tile_tokens + _spare_tiles(tokens) for each in shapes),
            splits=tuple(each.most_splits(min(tokens, most_draws)) for each in shapes),
        )
        for tokens in _buckets(_most_tokens(token_budget, width), first=16, least_gap=32)
    ]
    return sorted(decoding + tiled, key=lambda size: size.tokens)


def encoder_capture_sizes(
    shapes: Sequence[WorkShape], row_count: int, token_budget: int, width: int
) -> list[StepSize]:
    """An encoder's step can hold very many short texts, and any of its tokens can be pooled."""
    return [
        StepSize(
            tokens=tokens,
            outputs=tokens,
            tiles=tuple(tokens // each.tile_tokens + min(tokens, row_count) for each in shapes),
            splits=(0,) * len(shapes),
        )
        for tokens in _buckets(_most_tokens(token_budget, width), first=16, least_gap=64)
    ]


def clip_capture_sizes(
    shapes: Sequence[WorkShape], row_count: int, token_budget: int, length: int
) -> list[StepSize]:
    """Whisper's encoder takes only whole clips of one length, so its steps need no padding."""
    return [
        StepSize(
            tokens=clips * length,
            outputs=clips * length,
            tiles=tuple(clips * -(-length // each.tile_tokens) for each in shapes),
            splits=(0,) * len(shapes),
        )
        for clips in range(1, min(token_budget // length, row_count, _MOST_CLIPS) + 1)
    ]


def prefill_size(shapes: Sequence[WorkShape], tokens: int, outputs: int | None) -> StepSize:
    """A step with no decoding token, for dummy runs."""
    return StepSize(
        tokens=tokens, outputs=outputs, tiles=(1,) * len(shapes), splits=(0,) * len(shapes)
    )


def _most_tokens(token_budget: int, width: int) -> int:
    return min(token_budget, _MOST_TOKENS * (4 if width <= _NARROW else 1))


def _spare_tiles(tokens: int) -> int:
    return _SPARE_TILES * -(-tokens // _MOST_TOKENS)


def _buckets(last: int, first: int, least_gap: int) -> list[int]:
    """Double up to `least_gap`, which grows to 64 at 256 tokens, and to an eighth from 512 on.

    Past 256, cuBLAS can take longer for a size between two multiples of 64 than for the larger.
    """
    sizes = [first]
    while (top := sizes[-1]) < last:
        gap = min(top, least_gap) if top < 256 else max(1 << top.bit_length() >> 4, 64)
        sizes.append(top + gap)
    return [*sizes[:-1], last]
