"""Runs an encoder-decoder's encoder, and writes cross-attention's keys and values."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from twinpod_engine.cache.storage import CacheStorage
from twinpod_engine.layers.cross_attention import CrossAttention
from twinpod_engine.models.encoder_decoder import EncoderDecoder
from twinpod_engine.running.buckets import Buckets
from twinpod_engine.running.media import TowerRunner
from twinpod_engine.running.sequences import Sequences
from twinpod_engine.running.step_buffer import Columns, StepSize, describe_step
from twinpod_engine.running.views import Views
from twinpod_engine.scheduling.plan import Plan
from twinpod_kernels.batch import Batch


class EncoderRunner:
    def __init__(
        self,
        model: EncoderDecoder,
        cache: CacheStorage,
        tower: TowerRunner | None,
        token_budget: int,
    ) -> None:
        self._encoder, self._cache, self._tower = model.encoder, cache, tower
        setup = model.encoder.setup
        self._sequences = Sequences(model.setup.row_count, setup.context_length, setup.device)
        self._views = Views(model.encoder, cache, first_cache_layer=0)
        self.work_shapes = self._views.work_shapes
        self._buckets = Buckets(self._launch, self._sequences, "the encoder")
        cached = enumerate(layer for layer in model.attention_layers if layer.cache_spec)
        self._layers = {i: layer for i, layer in cached if isinstance(layer, CrossAttention)}
        # A tower's features replace all of a step's embeddings. Graphs read them from here.
        self._features = tower.room_for(token_budget).zero_() if tower else None

    def run(self, plan: Plan) -> None:
        """The page tables must be up to date."""
        self._sequences.update(plan)
        if self._tower and (overlay := self._tower.prepare(plan)):
            assert self._features is not None
            self._features[: len(overlay.features)] = overlay.features
        self._buckets.run(*describe_step(plan, np.arange(sum(plan.counts)), self.work_shapes))

    @torch.inference_mode()
    def dummy_run(self, sizes: Sequence[StepSize]) -> None:
        for size in sizes:
            self._buckets.dummy_run(size)

    @torch.inference_mode()
    def capture(self, sizes: Sequence[StepSize]) -> None:
        self._buckets.capture(sizes)

    def _launch(self, size: StepSize, columns: Columns) -> Tensor:
        positions = self._sequences.advance(columns.rows, columns.offsets, columns.steps)
        ids = self._sequences.read(columns.rows, positions)
        batch = Batch(rows=columns.rows, positions=positions, ids=ids)
        embeddings = self._encoder.embed(ids)
        if self._features is not None:
            embeddings.copy_(self._features[: size.tokens])
        states = self._encoder.forward(embeddings, batch, self._views.of(batch, columns))
        caches = self._cache.paged_caches(list(self._layers), columns.rows, positions)
        for layer, cache in zip(self._layers.values(), caches, strict=True):
            layer.write(states, cache)
        return states
