"""Times each step for the cost model, and says how long planning the next one can wait."""

from collections.abc import Callable

from twinpod_engine.scheduling.cost import CostModel
from twinpod_engine.scheduling.plan import Plan

# The next step is planned this long before the predicted end: for the host, and for error.
_LEAD_SECONDS = 0.003
_LEAD_SHARE = 0.15


class StepTimer:
    """A step begins when it is launched, or when the one before ends, whichever is later.

    It ends on the device. An eager launch keeps the host from reading it for tens of milliseconds.
    Counting that delay would plan the next step too late, and leave the device idle.
    """

    def __init__(self, cost: CostModel, clock: Callable[[], float]) -> None:
        self._cost, self._clock = cost, clock
        self._began = self._launched = 0.0

    def launching(self, *, is_idle: bool) -> None:
        self._launched = self._clock()
        if is_idle:
            self._began = self._launched

    def finished(self, plan: Plan, age: float) -> None:
        ended = self._clock() - age
        if not (plan.encodings or plan.adapter_loads):  # The model knows nothing of those.
            self._cost.observe(plan.work, ended - self._began, plan.decode_count)
        self._began = max(ended, self._launched)

    def slack(self, running: Plan) -> float:
        seconds = self._cost.seconds(running.work) * (1 - _LEAD_SHARE) - _LEAD_SECONDS
        return max(self._began + seconds - self._clock(), 0)
