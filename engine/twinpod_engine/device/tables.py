"""Tables on the device with a row for each running request. Only changes are uploaded."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from twinpod_engine.device.transfer import upload, upload_into

ALIGNMENT = 4  # in int32; a pointer's alignment is part of what Triton compiles for


class Table:
    """Holds int32. Writes gather on the host, and reach `cells` at the next flush."""

    def __init__(self, row_count: int, width: int, device: torch.device) -> None:
        self.cells = torch.zeros(row_count, width, dtype=torch.int32, device=device)
        self._width = width
        self._starts: list[int] = []
        self._runs: list[Sequence[int]] = []

    def write(self, row: int, column: int, values: Sequence[int]) -> None:
        """No cell may be written twice between two flushes."""
        self._starts.append(row * self._width + column)
        self._runs.append(values)

    def flush(self) -> None:
        if not self._runs:
            return
        values = np.concatenate(self._runs, dtype=np.int32, casting="unsafe")
        if len(self._runs) == 1:  # A lone request's first token waits for each operation here.
            upload_into(self.cells.view(-1).narrow(0, self._starts[0], len(values)), values)
        else:
            sizes = np.fromiter(map(len, self._runs), np.int64)
            places = np.arange(len(values)) + (self._starts - sizes.cumsum() + sizes).repeat(sizes)
            changes = upload(np.stack((places, values)), self.cells.device)
            self.cells.view(-1).scatter_(0, changes[0], changes[1].int())
        self._starts, self._runs = [], []

    def read(self, rows: Tensor) -> Tensor:
        return self.cells.index_select(0, rows)
