"""The kinds of work list. Layers with equal shapes share one, which is cut anew for each step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from twinpod_engine.layers.attention import Attention
from twinpod_engine.layers.cross_attention import CrossAttention
from twinpod_engine.layers.recurrent import RecurrentLayer
from twinpod_engine.models.model import Model
from twinpod_engine.scheduling.plan import Plan
from twinpod_kernels.attention.work import AttentionWork, Cutter, HeadShape, plan_attention
from twinpod_kernels.recurrent.work import CHUNK_TOKENS, plan_recurrence


@dataclass(frozen=True, slots=True)
class AttentionShape:
    heads: HeadShape
    window: int | None
    cutter: type[Cutter]

    @property
    def tile_tokens(self) -> int:
        return self.heads.tile_tokens

    def most_splits(self, tokens: int) -> int:
        return tokens + self.heads.spare_splits(tokens)

    def cut(self, plan: Plan) -> AttentionWork:
        """A draft attends as a decoding request of its own would: a few tokens make a poor tile."""
        decoding, counts, lengths = plan.decode_count, plan.counts, plan.lengths
        prefixes: Sequence[tuple[int, int, int]] = plan.shared_prefixes
        if sum(counts[:decoding]) > decoding:
            starts = [0, *accumulate(counts[:decoding])]
            prefixes = [(starts[i], starts[i + n] - starts[i], keys) for i, n, keys in prefixes]
            lengths = [*np.repeat(lengths[:decoding], counts[:decoding]), *lengths[decoding:]]
            counts, decoding = [*[1] * starts[-1], *counts[decoding:]], starts[-1]
        return plan_attention(
            counts, lengths, decoding, prefixes, self.heads, self.window, self.cutter
        )


@dataclass(frozen=True, slots=True)
class CrossAttentionShape(AttentionShape):
    def cut(self, plan: Plan) -> AttentionWork:
        across = replace(plan, lengths=plan.encoder_lengths, shared_prefixes=())
        return AttentionShape.cut(self, across)


@dataclass(frozen=True, slots=True)
class RecurrentShape:
    """Its chunks take the place of tiles, and its steps that of splits."""

    tile_tokens: int = CHUNK_TOKENS

    def most_splits(self, tokens: int) -> int:
        return tokens

    def cut(self, plan: Plan) -> AttentionWork:
        assert plan.states is not None
        return AttentionWork(*plan_recurrence(plan.counts, plan.decode_count, plan.states.accesses))


WorkShape = AttentionShape | RecurrentShape


def work_shapes(model: Model) -> list[WorkShape]:
    """One for each of the model's mixers."""
    return list(map(_work_shape, model.mixers))


def _work_shape(layer: Attention | RecurrentLayer) -> WorkShape:
    if isinstance(layer, RecurrentLayer):
        return RecurrentShape()
    kind = CrossAttentionShape if isinstance(layer, CrossAttention) else AttentionShape
    return kind(layer.shape, layer.spec.window, layer.kernels.cutter)
