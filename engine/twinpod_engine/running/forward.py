"""The forward pass over the KV cache: replayed from a graph if one holds the step, or launched."""

from collections.abc import Sequence

import torch
from torch import Tensor

from twinpod_engine.models.model import Model
from twinpod_engine.running.graphs import Graphs
from twinpod_engine.running.layout import StepLayout, StepSize
from twinpod_engine.running.sequences import Sequences
from twinpod_engine.running.transfer import staged, upload
from twinpod_kernels.attention_work import SPLIT_FIELDS, TILE_FIELDS
from twinpod_kernels.batch import Batch


class Forward:
    def __init__(self, model: Model, sequences: Sequences, page_count: int) -> None:
        """One more page than the scheduler knows takes the keys of the tokens that pad a step."""
        self._model = model
        self._sequences = sequences
        self._device = model.setup.device
        self._graphs = Graphs()
        slot_count = (page_count + 1) * sequences.page_size
        self._caches = [
            torch.empty(
                (2, shape.kv_heads, slot_count, shape.head_size),
                dtype=model.setup.dtype,
                device=self._device,
            )
            for shape in model.cache_shapes
        ]
        sequences.pages.cells[sequences.spare_row] = page_count

    def run(self, layout: StepLayout) -> Tensor:
        """Give the final states of the layout's outputs, and maybe padding after them."""
        spare_row = self._sequences.spare_row
        if graph := self._graphs.smallest_holding(layout.size):
            return graph.replay(staged(layout.pack(graph.size, spare_row), self._device))
        return self._launch(layout.size, upload(layout.pack(layout.size, spare_row), self._device))

    def rehearse(self, size: StepSize) -> Tensor:
        """Run a step that is all padding."""
        return self._launch(size, self._padding(size))

    def capture(self, sizes: Sequence[StepSize]) -> None:
        self._graphs.capture(self._launch, [(size, self._padding(size)) for size in sizes])

    def _padding(self, size: StepSize) -> Tensor:
        return upload(size.padding(self._sequences.spare_row), self._device)

    def _launch(self, size: StepSize, buffer: Tensor) -> Tensor:
        columns = size.columns(buffer)
        inputs = self._sequences.advance(columns.rows, columns.offsets, columns.steps)
        batch = Batch(
            rows=columns.rows,
            positions=inputs.positions,
            slots=inputs.slots,
            page_table=self._sequences.pages.cells,
            page_size=self._sequences.page_size,
            tiles=columns.tiles.view(-1, TILE_FIELDS),
            splits=columns.splits.view(-1, SPLIT_FIELDS),
            outputs=None if size.outputs is None else columns.outputs,
        )
        return self._model.forward(self._model.embed(inputs.ids), batch, self._caches)
