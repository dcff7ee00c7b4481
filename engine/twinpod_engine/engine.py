"""The loop: plan a step, queue it on the device, and only then read the step before."""

from typing import Protocol

from twinpod_engine.report import Capabilities, Load, Report
from twinpod_engine.scheduling.plan import Plan, StepResult
from twinpod_engine.scheduling.scheduler import Scheduler
from twinpod_engine.submission import Submission
from twinpod_engine.validation import validate


class LaunchedStep(Protocol):
    @property
    def plan(self) -> Plan: ...

    def wait(self) -> StepResult: ...


class StepRunner(Protocol):
    def launch(self, plan: Plan) -> LaunchedStep: ...


class Engine:
    """Drive it from one thread: submit and cancel at any time, and step while it is busy."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: StepRunner,
        capabilities: Capabilities,
        checkpoint_digest: str,
    ) -> None:
        self.capabilities = capabilities
        self.checkpoint_digest = checkpoint_digest
        self._scheduler = scheduler
        self._runner = runner
        self._in_flight: LaunchedStep | None = None

    @property
    def busy(self) -> bool:
        return self._in_flight is not None or self._scheduler.busy

    @property
    def load(self) -> Load:
        return self._scheduler.load

    def submit(self, submission: Submission) -> None:
        """Raises InvalidSubmissionError or QueueFullError, and then changes nothing."""
        validate(submission, self.capabilities)
        self._scheduler.add(submission)

    def cancel(self, id: int) -> None:
        """The next report holds its ending, unless it has had one."""
        self._scheduler.cancel(id)

    def step(self) -> Report:
        plan = self._scheduler.plan()
        previous, self._in_flight = self._in_flight, self._runner.launch(plan) if plan else None
        if previous is not None:
            self._scheduler.commit(previous.plan, previous.wait())
        return self._scheduler.report()
