"""The main thread's work. It trades only plain data with gRPC, and never waits for the network."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import NoReturn, Protocol

from twinpod_engine.errors import InvalidSubmissionError, QueueFullError
from twinpod_engine.report import Capabilities, Load, Report
from twinpod_engine.submission import Submission
from twinpod_services.errors import CallError, Code, invalid


class Engine(Protocol):
    """What the pod needs of `twinpod_engine.engine.Engine`."""

    @property
    def capabilities(self) -> Capabilities: ...
    @property
    def checkpoint_digest(self) -> str: ...
    @property
    def load(self) -> Load: ...
    @property
    def busy(self) -> bool: ...
    def submit(self, submission: Submission, /) -> None: ...
    def cancel(self, id: int, /) -> None: ...
    def step(self) -> Report: ...


@dataclass(frozen=True, slots=True)
class Orders:
    submissions: Sequence[Submission] = ()
    cancels: Sequence[int] = ()


@dataclass(frozen=True, slots=True)
class Refusal:
    id: int
    error: CallError


News = Report | Refusal


def run_loop(
    engine: Engine, inbox: SimpleQueue[Orders], publish: Callable[[News], object]
) -> NoReturn:
    while True:
        if not engine.busy:
            _obey(engine, inbox.get(), publish)
        # Orders that come meanwhile wait for the next turn, so a flood cannot hold up the step.
        for _ in range(inbox.qsize()):
            _obey(engine, inbox.get(), publish)
        if engine.busy:
            publish(engine.step())


def _obey(engine: Engine, orders: Orders, publish: Callable[[News], object]) -> None:
    for submission in orders.submissions:
        try:
            engine.submit(submission)
        except InvalidSubmissionError as error:
            publish(Refusal(submission.id, invalid(error.field, error.reason)))
        except QueueFullError as error:
            publish(Refusal(submission.id, CallError(Code.RESOURCE_EXHAUSTED, str(error))))
    for id in orders.cancels:
        engine.cancel(id)
