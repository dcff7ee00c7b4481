"""Turns final states into tokens, and leaves those on the device for the next step."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from twinpod_engine.models.model import GenerativeModel
from twinpod_engine.running.logit_edits import Biases, Penalties
from twinpod_engine.running.sequences import Sequences
from twinpod_engine.running.tables import Table
from twinpod_engine.running.transfer import upload
from twinpod_engine.scheduling.plan import Admission
from twinpod_engine.submission import Generation
from twinpod_kernels.sampling import SETTINGS_FIELDS, pack_settings


class Sampler:
    def __init__(self, model: GenerativeModel, sequences: Sequences) -> None:
        self._model = model
        self._sequences = sequences
        self._settings = Table(sequences.spare_row, SETTINGS_FIELDS, model.setup.device)
        self._penalties = Penalties(sequences)
        self._biases = Biases(sequences)

    def admit(self, admission: Admission, task: Generation) -> None:
        how = task.sampling
        settings = pack_settings(
            how.temperature, how.top_k, how.top_p, how.min_p, how.seed, task.choice
        )
        self._settings.write(admission.row, 0, settings)
        self._penalties.admit(admission, task)
        self._biases.admit(admission, task)

    def flush(self) -> None:
        """Upload what the admissions wrote."""
        for table in (self._settings, self._penalties.table, self._biases.table):
            table.flush()

    def sample(self, states: Tensor, rows: Sequence[int], longest: int) -> Tensor:
        """Draw the next token of each row. None has more than `longest` tokens."""
        device_rows = upload(np.array(rows, np.int32), states.device)
        positions = self._sequences.lengths.index_select(0, device_rows)
        logits = self._penalties.apply(self._model.logits(states), rows, positions, longest)
        logits = self._biases.apply(logits, rows, positions)
        tokens = self._model.setup.kernels.sample(
            logits, self._settings.read(device_rows), positions
        )
        self._sequences.append(device_rows, positions, tokens)
        return tokens

    def rehearse(self, states: Tensor) -> None:
        """Launch the kernels that sampling these states could need, and change nothing."""
        logits, count = self._model.logits(states), len(states)
        positions = self._sequences.lengths[:count]
        for edited in (logits, logits.float()):
            self._model.setup.kernels.sample(edited, self._settings.cells[:count], positions)
