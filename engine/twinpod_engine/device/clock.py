"""Tells how long ago the GPU came to a point in its work, which a busy host does not see."""

import time
from typing import NamedTuple

import torch


class Mark(NamedTuple):
    event: torch.cuda.Event
    earliest: float  # on the host's clock: when it was queued, or once known, when it was passed


class DeviceClock:
    """Events give only the time between them, so each is dated from the one before."""

    def __init__(self) -> None:
        self._last: Mark | None = None

    def mark(self) -> Mark:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return Mark(event, time.monotonic())

    def wait(self, mark: Mark) -> float:
        """Wait until the GPU has passed the mark, and give the seconds since it did."""
        if self._last is None or not mark.event.query():
            mark.event.synchronize()
            passed = now = time.monotonic()
        else:
            dated = self._last.earliest + self._last.event.elapsed_time(mark.event) / 1000
            now = time.monotonic()
            passed = min(max(dated, mark.earliest), now)  # The two clocks drift apart.
        self._last = Mark(mark.event, passed)
        return now - passed
