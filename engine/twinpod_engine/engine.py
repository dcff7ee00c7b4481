"""The loop: plan a step, queue it on the device, and only then read the step before."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import countOf
from typing import Any, Protocol

from twinpod_engine.api.commands import Command, CommandHandler, StepCounts
from twinpod_engine.api.errors import FieldError
from twinpod_engine.api.report import Capabilities, Load, Report
from twinpod_engine.api.submission import Generation, MediaKey, MediaSpan, Pixels, Submission
from twinpod_engine.api.validation import validate
from twinpod_engine.api.virtual_tokens import beside_virtual_tokens
from twinpod_engine.cache.host_tier import Copies, CopyProgress
from twinpod_engine.grammars.compiler import GrammarCompiler, TokenBytes
from twinpod_engine.grammars.matchers import GrammarMatchers
from twinpod_engine.lora.registry import AdapterRegistry
from twinpod_engine.scheduling.plan import Drafts, Masks, Plan, StepResult
from twinpod_engine.scheduling.scheduler import Scheduler
from twinpod_engine.scheduling.timer import StepTimer

_IDLE_SECONDS = 0.001  # the pause when all work waits for a grammar, for pixels, a file or a copy


class LaunchedStep(Protocol):
    @property
    def plan(self) -> Plan: ...

    @property
    def is_synchronous(self) -> bool:
        """Whether launching it has also computed it, as on a CPU."""

    def wait(self) -> StepResult: ...


class StepRunner(Protocol):
    def launch(self, plan: Plan, /) -> Any:
        """Queue any drafting, and the forward pass."""

    def propose(self, plan: Plan, /) -> None:
        """Queue the drafting alone. `verify` must come next."""

    def verify(self, plan: Plan, forced: Drafts, /) -> Any:
        """Let these take the place of their rows' first drafts, and queue the forward pass."""

    def wait_for_drafts(self, forward: Any, /) -> Drafts:
        """Give those that `verify` has begun to verify."""

    def finish(self, forward: Any, masks: Masks | None, /) -> LaunchedStep:
        """Queue the rest of the step that `launch` began."""

    def copy(self, copies: Copies, /) -> None:
        """Queue copies to and from the host tier."""

    @property
    def copy_progress(self) -> CopyProgress: ...


class MediaEncoder(Protocol):
    """The vision encoder, as far as the engine needs it to check a request's images."""

    def feature_id(self, span: MediaSpan, /) -> int | None: ...
    def feature_count(self, span: MediaSpan, /) -> int: ...
    def takes(self, key: MediaKey, pixels: Pixels, /) -> bool: ...


class Engine:
    """Continuous batching over one model, with scheduling overlapped with the device's work.

    Use it from one thread: submit and cancel at any time, and step while it is busy.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runner: StepRunner,
        capabilities: Capabilities,
        checkpoint_digest: str,
        media_encoder: MediaEncoder | None = None,
        registry: AdapterRegistry | None = None,
        clock: Callable[[], float] = time.monotonic,
        handlers: Sequence[CommandHandler] = (),
    ) -> None:
        self.capabilities = capabilities
        self.checkpoint_digest = checkpoint_digest
        self._scheduler = scheduler
        self._runner = runner
        self._media_encoder = media_encoder
        self._registry = registry
        self._handlers = handlers
        self._planned_count = self._ended_count = 0  # of steps
        self._matchers: GrammarMatchers | None = None
        self._timer = StepTimer(scheduler.cost, clock)
        self._in_flight: LaunchedStep | None = None
        self._planned: Plan | None = None  # and not yet launched

    @property
    def busy(self) -> bool:
        has_steps = self._in_flight or self._planned or self._scheduler.busy
        return bool(has_steps) or any(handler.busy for handler in self._handlers)

    @property
    def slack(self) -> float:
        """The seconds that the next `step` can wait, without leaving the device idle.

        A request that arrives within them gets into the next step, and not the one after. Waiting
        risks a gap between steps, so it is done only while someone streams.
        """
        running = self._in_flight
        if running is None or running.is_synchronous or not self._scheduler.stream_count:
            return 0
        return self._timer.slack(running.plan)

    @property
    def adapters(self) -> Mapping[str, str]:
        """The digest of each loaded adapter, by its name."""
        return self._registry.digests if self._registry else {}

    @property
    def load(self) -> Load:
        return self._scheduler.load

    def enable_grammars(self, token_bytes: TokenBytes) -> None:
        """Give the engine each token's bytes. Until then, a request with a grammar is refused."""
        size = self.capabilities.vocabulary_size
        if self.capabilities.generates and any(id < size for id in token_bytes.eos_ids):
            self._matchers = GrammarMatchers(GrammarCompiler(token_bytes, size))

    def submit(self, submission: Submission) -> None:
        """Queue a request. Raises FieldError or QueueFullError, and then changes nothing."""
        adapter = self._registry.find(submission.adapter) if self._registry else None
        if submission.adapter and adapter is None:
            raise FieldError("model", "is an adapter that is no longer loaded")
        validate(submission, beside_virtual_tokens(self.capabilities, submission.adapter))
        self._check_spans(submission)
        task = submission.task
        if not isinstance(task, Generation) or task.grammar is None:
            self._scheduler.add(submission, adapter)
        elif self._matchers is None:
            raise FieldError("grammar", "needs a vocabulary with an end of sequence")
        else:
            self._scheduler.hold(submission, adapter)
            self._matchers.start_compiling(submission.id, task)

    def execute(self, command: Command) -> None:
        """Start a command that the engine has a handler for. A later report holds its result."""
        [handler] = [handler for handler in self._handlers if handler.takes(command)]
        handler.enqueue(command)

    def supply(self, id: int, digest: str, pixels: Pixels) -> None:
        """Answer a report's request for pixels. An answer that is no longer wanted is dropped."""
        for key in self._scheduler.exchange.asked_of(id, digest):
            if self._media_encoder is None or not self._media_encoder.takes(key, pixels):
                reason = "has pixels that do not fit the model's vision encoder"
                self._scheduler.fail(id, FieldError("images", reason))
                return
            self._scheduler.supply(key, pixels)

    def cancel(self, id: int) -> None:
        """Abort a request. The next report holds its ending, unless it has already ended."""
        self._scheduler.cancel(id)

    def step(self) -> Report:
        """Launch the next step, report the previous one, and apply any commands that are ready."""
        report = self._advance()
        for handler in self._handlers:
            if results := handler.apply_ready(StepCounts(self._planned_count, self._ended_count)):
                report = replace(report, command_results=[*report.command_results, *results])
                if handler is self._registry:
                    report = replace(report, adapters=self.adapters)
        return report

    def _advance(self) -> Report:
        previous, self._in_flight = self._in_flight, None
        plan, self._planned = self._planned or self._plan(), None
        if plan is None:
            if previous is None and self.busy:
                time.sleep(_IDLE_SECONDS)
            return self._read(previous)

        if previous and previous.is_synchronous:  # Its tokens must not wait for this plan.
            self._planned = plan
            return self._read(previous)

        self._timer.launching(is_idle=previous is None)
        if self._matchers and self._matchers.constrains(plan):
            return self._advance_under_grammars(self._matchers, plan, previous)
        self._in_flight = self._runner.finish(self._runner.launch(plan), None)
        return self._read(previous)

    def _advance_under_grammars(
        self, matchers: GrammarMatchers, plan: Plan, previous: LaunchedStep | None
    ) -> Report:
        """A mask depends on the tokens before it, so it is filled while the forward pass runs.

        Text that a grammar forces depends on them too, and is found while the drafter runs.
        """
        drafts: Drafts = {}
        if matchers.constrains_drafts(plan):
            self._runner.propose(plan)
            report = self._read(previous)
            forward = self._runner.verify(plan, matchers.forced(plan))
            drafts = self._runner.wait_for_drafts(forward)
        else:
            forward = self._runner.launch(plan)
            report = self._read(previous)
        masks = matchers.masks(plan, drafts)
        self._fail_grammars(matchers)
        self._in_flight = self._runner.finish(forward, masks)
        return report

    def _fail_grammars(self, matchers: GrammarMatchers) -> None:
        for id, error in matchers.take_errors().items():
            self._scheduler.fail(id, FieldError("grammar", error))

    def _plan(self) -> Plan | None:
        if tier := self._scheduler.host_tier:
            tier.commit(self._runner.copy_progress)
        plan = self._scheduler.plan()
        self._planned_count += plan is not None
        if tier and (copies := tier.take_copies()):
            self._runner.copy(copies)
        return plan

    def _check_spans(self, submission: Submission) -> None:
        for index, span in enumerate(submission.images):
            assert self._media_encoder is not None
            id = self._media_encoder.feature_id(span)
            places = countOf(submission.prompt[span.start : span.end], id)
            if not 0 < places == self._media_encoder.feature_count(span):
                reason = f"has {places} places for features, which does not fit its grid"
                reason += " or its duration" if span.frames else ""
                raise FieldError(f"images[{index}]", reason)

    def _read(self, step: LaunchedStep | None) -> Report:
        if step is not None:
            result = step.wait()
            self._ended_count += 1
            self._timer.finished(step.plan, result.age)
            if self._matchers:
                result = self._matchers.review(step.plan, result)
            self._scheduler.commit(step.plan, result)
        if self._matchers is None:
            return self._scheduler.report()

        self._fail_grammars(self._matchers)
        for id, error in self._matchers.compiled():
            if error is None:
                self._scheduler.stop_holding(id)
            else:
                self._scheduler.fail(id, FieldError("grammar", error))
        report = self._scheduler.report()
        self._matchers.advance(report)
        return report
