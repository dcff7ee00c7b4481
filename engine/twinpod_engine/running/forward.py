"""The forward pass: from a plan to the final states of its tokens."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from twinpod_engine.cache.storage import CacheStorage
from twinpod_engine.lora.device_adapters import DeviceAdapters
from twinpod_engine.lora.virtual_tokens import Runs, VirtualTokens
from twinpod_engine.models.model import Model
from twinpod_engine.running.buckets import Buckets
from twinpod_engine.running.media import Overlay, TowerRunner
from twinpod_engine.running.sequences import Sequences
from twinpod_engine.running.step_buffer import Columns, StepSize, describe_step
from twinpod_engine.running.tap import StateTap
from twinpod_engine.running.views import Views
from twinpod_engine.scheduling.plan import Plan
from twinpod_kernels.batch import Batch


class Forward:
    def __init__(
        self,
        model: Model,
        sequences: Sequences,
        cache: CacheStorage,
        *,
        first_cache_layer: int = 0,
        tower: TowerRunner | None = None,
        adapters: DeviceAdapters | None = None,
        tap: StateTap | None = None,
    ) -> None:
        self.model, self.sequences, self.cache = model, sequences, cache
        self._tower, self._adapters, self._tap = tower, adapters, tap
        self._virtual_tokens = VirtualTokens()
        self._views = Views(model, cache, first_cache_layer)
        self.work_shapes = self._views.work_shapes
        # Steps with an adapter have graphs of their own, so that the others stay fused.
        self._buckets = {each: self._new_buckets(each) for each in sorted({False, bool(adapters)})}

    def run(self, plan: Plan, outputs: NDArray[np.int64]) -> Tensor:
        """Give the final states of the `outputs` among the plan's tokens, and maybe padding."""
        overlay = self._tower.prepare(plan) if self._tower else None
        adapted = self._adapters is not None and self._adapters.prepare(plan)
        virtual = self._virtual_tokens.prepare(plan) if self._adapters else []
        if self.model.begin_step(plan) and overlay is None and not virtual:
            buckets = self._buckets[adapted]
        else:
            buckets = self._new_buckets(adapted, overlay, virtual)
        return buckets.run(*describe_step(plan, outputs, self.work_shapes))

    def dummy_run(self, size: StepSize) -> Tensor:
        """Run a step that is all padding."""
        return [buckets.dummy_run(size) for buckets in self._buckets.values()][-1]

    def dummy_image_run(self, size: StepSize) -> None:
        """The same, if a step with an image takes other kernels."""
        if self._tower and self._tower.sees_ahead:
            self._new_buckets(False, self._tower.dummy_overlay()).dummy_run(size)

    def capture(self, sizes: Sequence[StepSize]) -> None:
        for buckets in self._buckets.values():
            buckets.capture(sizes)

    def _new_buckets(
        self, adapted: bool, overlay: Overlay | None = None, virtual: Runs = ()
    ) -> Buckets:
        """Until they are captured, they run every step eagerly."""
        subject = "the model with adapters" if adapted else "the model"
        return Buckets(partial(self._launch, adapted, overlay, virtual), self.sequences, subject)

    def _launch(
        self,
        adapted: bool,
        overlay: Overlay | None,
        virtual: Runs,
        size: StepSize,
        columns: Columns,
    ) -> Tensor:
        positions = self.sequences.advance(columns.rows, columns.offsets, columns.steps)
        ids = self.sequences.read(columns.rows, positions)
        batch = Batch(
            rows=columns.rows,
            positions=positions,
            ids=ids,
            last_visible=overlay.last_visible(positions) if overlay else None,
            features=(overlay.tokens, overlay.features) if overlay else None,
            adapters=self._adapters.slots_of(columns.rows) if self._adapters and adapted else None,
            outputs=None if size.outputs is None else columns.outputs,
        )
        views = self._views.of(batch, columns)
        embeddings = self.model.embed(ids)
        if overlay is not None:
            embeddings.index_copy_(0, overlay.tokens, overlay.features[:, : embeddings.shape[1]])
        for place, run in virtual:
            embeddings[place : place + len(run)].copy_(run, non_blocking=True)
        if self._tap:
            return self._tap.forward(self.model, embeddings, batch, views)
        return self.model.forward(embeddings, batch, views)
