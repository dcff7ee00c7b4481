"""Drafts with a head, which reads the model's states and samples with the request's own noise.

The head's keys lie in the model's pages, so it *observes* every step, drafted or not. That takes
little more than one projection. To *draft*, it runs once for each token, from the last state seen.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from twinpod_engine.api.submission import Generation
from twinpod_engine.cache.storage import CacheStorage
from twinpod_engine.models.draft_heads.head import DraftHead
from twinpod_engine.running.buckets import Buckets
from twinpod_engine.running.capture_sizes import capture_sizes, prefill_size
from twinpod_engine.running.runner import Drafter
from twinpod_engine.running.sampler import Sampler
from twinpod_engine.running.sequences import Sequences
from twinpod_engine.running.step_buffer import Columns, StepSize, describe_step
from twinpod_engine.running.tap import StateTap
from twinpod_engine.running.views import Views
from twinpod_engine.scheduling.plan import Plan
from twinpod_kernels.batch import Batch

_NO_OUTPUTS = np.empty(0, np.int64)


class HeadDrafter(Drafter):
    def __init__(
        self,
        head: DraftHead,
        tap: StateTap,
        sequences: Sequences,
        cache: CacheStorage,
        first_cache_layer: int,
    ) -> None:
        self._head, self._tap, self._theirs = head, tap, sequences
        # A length here is the place of the token that the head reads next, one past its own.
        self._ours = sequences.with_own_lengths()
        self._states = tap.states.new_zeros(sequences.spare_row + 1, head.state_size)  # by row
        self._sampler = Sampler(head, self._ours, None)
        self._views = Views(head, cache, first_cache_layer)
        # The last block attends only to draft, so observing with a single block needs no work.
        self._observed_shapes = self._views.work_shapes if len(head.blocks) > 1 else []
        self._observing = Buckets(self._observe, sequences, "the head's observing")
        self._drafting = Buckets(self._draft, sequences, "the head's drafting")

    def draft(self, plan: Plan) -> None:
        for admission in plan.admissions:
            if isinstance(admission.task, Generation):
                self._sampler.admit(admission, admission.task)
        if plan.admissions:
            self._sampler.flush()
        if not plan.draft_count:
            return
        rows, lengths = zip(*plan.drafted.items(), strict=True)
        count, ones = len(rows), [1] * len(rows)
        each = replace(
            plan, rows=rows, counts=ones, lengths=lengths, decode_count=count, shared_prefixes=()
        )
        step = describe_step(each, np.arange(count), self._views.work_shapes)
        for _ in range(plan.draft_count):
            self._sampler.sample(self._drafting.run(*step)[:count], rows, max(lengths), None)

    def observe(self, plan: Plan) -> None:
        self._observing.run(*describe_step(plan, _NO_OUTPUTS, self._observed_shapes))

    def largest_size(self, token_budget: int) -> StepSize:
        return prefill_size(self._observed_shapes, token_budget, outputs=1)

    def capture_sizes(self, token_budget: int) -> list[StepSize]:
        """Those in which every token is an output are for drafting. The others observe."""
        rows, width = self._ours.spare_row, self._head.setup.config.hidden_size
        drafting = capture_sizes(self._views.work_shapes, rows, token_budget, width)
        observing = capture_sizes(self._observed_shapes, len(self._tap.states), token_budget, width)
        return [
            *(size for size in drafting if size.outputs is None),
            *(size for size in observing if size.outputs is not None),
        ]

    @torch.inference_mode()
    def dummy_run(self, sizes: Sequence[StepSize]) -> None:
        for size in sizes:
            if size.outputs is None:
                self._sampler.dummy_run(self._drafting.dummy_run(size))
            else:
                self._observing.dummy_run(size)

    @torch.inference_mode()
    def capture(self, sizes: Sequence[StepSize]) -> None:
        drafting = [size for size in sizes if size.outputs is None]
        self._drafting.capture(drafting)
        self._sampler.capture([size.tokens for size in drafting])
        self._observing.capture([size for size in sizes if size.outputs is not None])

    def _observe(self, size: StepSize, columns: Columns) -> Tensor:
        """The keys for rejected drafts are of no use, and the next step writes over them."""
        rows, theirs = columns.rows, self._theirs
        # The tap has stale positions for any padding that the model's own bucket lacked.
        positions = self._tap.positions[: size.tokens] * columns.steps
        states = self._head.read(self._tap.states[: size.tokens])
        is_last = positions + 1 == theirs.lengths.index_select(0, rows)
        self._states.index_copy_(0, rows.where(is_last, theirs.spare_row).long(), states)
        self._ours.lengths.copy_(theirs.lengths)

        ids = theirs.read(rows, (positions + 1).clamp_(max=theirs.context_length - 1))
        batch = Batch(rows=rows, positions=positions, states=states)
        earlier = self._views.of(batch, columns)[:-1] if self._observed_shapes else []
        self._head.write_keys(self._head.embed(ids), batch, earlier, self._views.caches(batch)[-1])
        return states

    def _draft(self, size: StepSize, columns: Columns) -> Tensor:
        rows = columns.rows
        places = self._ours.advance(rows, columns.offsets, columns.steps)
        embeddings = self._head.embed(self._ours.read(rows, places))
        states = self._states.index_select(0, rows)
        batch = Batch(rows=rows, positions=places - columns.steps, states=states)
        states = self._head.forward(embeddings, batch, self._views.of(batch, columns))
        self._states.index_copy_(0, rows.long(), states)
        return states
