"""Runs an encoder-decoder's encoder, and writes cross-attention's keys and values."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from twinpod_engine.cache.storage import CacheStorage
from twinpod_engine.layers.cross_attention import CrossAttention
from twinpod_engine.models.encoder_decoder import EncoderDecoder
from twinpod_engine.running.forward import Forward
from twinpod_engine.running.media import TowerRunner
from twinpod_engine.running.sequences import Sequences
from twinpod_engine.running.step_buffer import StepSize
from twinpod_engine.scheduling.plan import Plan
from twinpod_kernels.batch import Batch


class EncoderRunner:
    def __init__(
        self, model: EncoderDecoder, cache: CacheStorage, tower: TowerRunner | None
    ) -> None:
        setup = model.encoder.setup
        sequences = Sequences(model.setup.row_count, setup.context_length, setup.device)
        self.forward = Forward(model.encoder, sequences, cache, tower=tower, then=self._write)
        cached = enumerate(layer for layer in model.attention_layers if layer.cache_spec)
        self._layers = {i: layer for i, layer in cached if isinstance(layer, CrossAttention)}

    def run(self, plan: Plan) -> None:
        """The page tables must be up to date."""
        self.forward.sequences.update(plan)
        self.forward.run(plan, np.arange(sum(plan.counts)))

    @torch.inference_mode()
    def dummy_run(self, sizes: Sequence[StepSize]) -> None:
        for size in sizes:
            self.forward.dummy_run(size)

    @torch.inference_mode()
    def capture(self, sizes: Sequence[StepSize]) -> None:
        self.forward.capture(sizes)

    def _write(self, states: Tensor, batch: Batch) -> None:
        caches = self.forward.cache.paged_caches(list(self._layers), batch.rows, batch.positions)
        for layer, cache in zip(self._layers.values(), caches, strict=True):
            layer.write(states, cache)
