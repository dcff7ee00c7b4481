"""Runs an encoder-decoder's encoder, and writes cross-attention's keys and values."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from twinpod_engine.cache.storage import CacheStorage
from twinpod_engine.device.transfer import upload
from twinpod_engine.layers.cross_attention import CrossAttention
from twinpod_engine.models.encoder_decoder import EncoderDecoder
from twinpod_engine.running.forward import Forward
from twinpod_engine.running.media import TowerRunner
from twinpod_engine.running.sequences import Sequences
from twinpod_engine.running.step_buffer import StepSize
from twinpod_engine.scheduling.plan import Plan


class EncoderRunner:
    def __init__(
        self, model: EncoderDecoder, cache: CacheStorage, tower: TowerRunner | None
    ) -> None:
        setup = model.encoder.setup
        sequences = Sequences(model.setup.row_count, setup.context_length, setup.device)
        self.forward = Forward(model.encoder, sequences, cache, tower=tower)
        self._spare_row = sequences.spare_row
        cached = enumerate(layer for layer in model.attention_layers if layer.cache_spec)
        self._layers = {i: layer for i, layer in cached if isinstance(layer, CrossAttention)}

    def run(self, plan: Plan) -> None:
        """The page tables must be up to date."""
        self.forward.sequences.update(plan)
        count = sum(plan.counts)
        states = self.forward.run(plan, np.arange(count))
        # A graph's padding is written too, to the spare row, so these kernels see no other sizes.
        rows, positions = places = np.zeros((2, len(states)), np.int32)
        rows[:count], rows[count:] = np.repeat(plan.rows, plan.counts), self._spare_row
        positions[:count] = np.concat([np.arange(each) for each in plan.counts])
        self._write(states, *upload(places, states.device))

    @torch.inference_mode()
    def dummy_run(self, sizes: Sequence[StepSize]) -> None:
        for size in sizes:
            states = self.forward.dummy_run(size)
            positions = self.forward.sequences.lengths.new_zeros(len(states))
            self._write(states, positions + self._spare_row, positions)

    @torch.inference_mode()
    def capture(self, sizes: Sequence[StepSize]) -> None:
        self.dummy_run(sizes)  # `_write` is in no graph.
        self.forward.capture(sizes)

    def _write(self, states: Tensor, rows: Tensor, positions: Tensor) -> None:
        caches = self.forward.cache.paged_caches(list(self._layers), rows, positions)
        for layer, cache in zip(self._layers.values(), caches, strict=True):
            layer.write(states, cache)
