"""Turns final states into tokens, and leaves those on the device for the next step."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from twinpod_engine.api.submission import Generation
from twinpod_engine.device.graphs import Graph, capture
from twinpod_engine.device.tables import Table
from twinpod_engine.device.transfer import Mirror
from twinpod_engine.models.model import GenerativeModel
from twinpod_engine.running.logit_edits import (
    BadWords,
    Biases,
    Penalties,
    RepeatedNgrams,
    apply_masks,
)
from twinpod_engine.running.sequences import Sequences
from twinpod_engine.running.timestamp_rules import TimestampRules
from twinpod_engine.running.verifier import Verifier
from twinpod_engine.scheduling.plan import Admission, Masks
from twinpod_kernels.sampling.reference import SETTINGS_FIELDS, pack_settings

Edit = Callable[[Tensor, Tensor], Tensor]  # from logits and their positions, to logits


class Sampler:
    def __init__(
        self, model: GenerativeModel, sequences: Sequences, verifier: Verifier | None
    ) -> None:
        setup, spare_row = model.setup, sequences.spare_row
        self._model = model
        self._sequences = sequences
        self._draws = draws = verifier or sequences
        self._settings = Table(spare_row + 1, SETTINGS_FIELDS, setup.device)
        self._edits = [
            *(kind(sequences) for kind in (Penalties, Biases, BadWords, RepeatedNgrams)),
            TimestampRules(sequences, getattr(setup.config, "eos_token_id", None)),
        ]
        self._rows = Mirror(np.full(draws.most_draws, spare_row, np.int32), setup.device)
        self._last_rows: Sequence[int] = ()
        self._states = torch.zeros(
            draws.most_draws, setup.config.hidden_size, dtype=setup.dtype, device=setup.device
        )
        self._graph_sizes: Sequence[int] = ()
        self._graphs: Sequence[Graph] = ()

    def admit(self, admission: Admission, task: Generation) -> None:
        how = task.sampling
        settings = pack_settings(
            how.temperature, how.top_k, how.top_p, how.min_p, how.seed, task.choice
        )
        self._settings.write(admission.row, 0, settings)
        for edit in self._edits:
            edit.admit(admission, task)

    def flush(self) -> None:
        """Upload what the admissions wrote."""
        for table in (self._settings, *(edit.table for edit in self._edits)):
            table.flush()

    def sample(
        self, states: Tensor, rows: Sequence[int], longest: int, masks: Masks | None
    ) -> Tensor:
        """Draw a token for each of `rows`, and maybe padding after them.

        No row has more than `longest` tokens.
        """
        count = len(rows)
        if rows != self._last_rows:  # They stay the same until a request begins or ends.
            padded = np.full(self._draws.most_draws, self._sequences.spare_row, np.int32)
            padded[:count] = self._last_rows = rows
            self._rows.show(padded)
        edits = [edit for edit in self._edits if edit.rows and not edit.rows.isdisjoint(rows)]
        if self._graphs and masks is None and not edits:
            self._states[:count] = states
            return self._graphs[bisect_left(self._graph_sizes, count)].replay()

        def edit(logits: Tensor, positions: Tensor) -> Tensor:
            for each in edits:
                logits = each.apply(logits, rows, positions, longest)
            return logits if masks is None else apply_masks(logits, masks)

        return self._draw(states, edit)

    def dummy_run(self, states: Tensor) -> None:
        """Launch the kernels that sampling these states could need, and change nothing."""
        rows = self._rows.tensor[: len(states)]
        logits, positions = (
            self._model.logits(states[: len(rows)]),
            self._draws.positions_of_draws(rows),
        )
        for edited in (logits, logits.float()):
            self._model.setup.kernels.sample(edited, self._settings.read(rows), positions)

    def capture(self, counts: Sequence[int]) -> None:
        """Record draws from unedited logits. The counts rise to the most that a step can have."""
        launches = [partial(self._draw, self._states[:count]) for count in counts]
        self._graph_sizes, self._graphs = counts, capture(launches, "the sampler")

    def _draw(self, states: Tensor, edit: Edit = lambda logits, _: logits) -> Tensor:
        rows = self._rows.tensor[: len(states)]
        positions = self._draws.positions_of_draws(rows)
        settings = self._settings.read(rows)
        logits = edit(self._model.logits(states), positions)
        setup = self._model.setup
        tokens = setup.ranks.broadcast(setup.kernels.sample(logits, settings, positions))
        return self._draws.append(rows, positions, tokens)
