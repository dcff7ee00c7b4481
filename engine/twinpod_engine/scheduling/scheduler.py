"""Continuous batching: spends each step's budget on the tokens that requests know but have not
computed. Decoding requests get theirs first, and prompts share the rest, in chunks.
"""

from collections.abc import Sequence

from twinpod_engine.api.errors import FieldError, QueueFullError
from twinpod_engine.api.report import Ending, Load, Logprobs, Outcome, Report
from twinpod_engine.api.submission import Adapter, Embedding, MediaKey, Pixels, Submission
from twinpod_engine.cache.kv_cache import KVCache
from twinpod_engine.scheduling.budget import StepBudget
from twinpod_engine.scheduling.config import SchedulerConfig
from twinpod_engine.scheduling.cost import CostModel, Work
from twinpod_engine.scheduling.drafts import DraftPolicy
from twinpod_engine.scheduling.images import check_images_fit
from twinpod_engine.scheduling.plan import Plan, StepResult
from twinpod_engine.scheduling.plan_builder import PlanBuilder
from twinpod_engine.scheduling.prefill import Prefill
from twinpod_engine.scheduling.request import Request
from twinpod_engine.scheduling.resources import Resources


class Scheduler:
    """Every plan must be carried out, in order, and its result committed.

    That order is what lets the scheduler run ahead. A page can be shared once the step that fills
    it is planned, and a page or row can be reused while its last step is still in flight.
    """

    def __init__(self, config: SchedulerConfig, cache: KVCache, cost: CostModel) -> None:
        self.cost, self.host_tier = cost, cache.host
        self._config, self._cache = config, cache
        self._resources = resources = Resources(config, cache)
        self.exchange, self._queue = resources.exchange, resources.queue
        self._running, self._held = resources.running, resources.held
        self._prefill = Prefill(config, resources)
        self._drafts = DraftPolicy(cost, config.min_draft_tokens, config.max_draft_tokens)
        self._tokens: list[tuple[int, Sequence[int]]] = []
        self._logprobs: list[tuple[int, Sequence[Logprobs]]] = []
        self._endings: list[Ending] = []

    @property
    def busy(self) -> bool:
        copies = self.host_tier and self.host_tier.busy
        return bool(self._running or self._queue.waiting or self._held or self._endings or copies)

    @property
    def stream_count(self) -> int:
        return self._resources.stream_count

    @property
    def load(self) -> Load:
        tier = self.host_tier
        return Load(
            running_count=len(self._running),
            waiting_count=len(self._queue.waiting) + len(self._held),
            used_slab_count=self._cache.used_slab_count,
            slab_count=self._cache.slab_count,
            preemption_count=self._resources.preemption_count,
            draft_count=self._drafts.offered_count,
            accepted_draft_count=self._drafts.accepted_count,
            stored_bytes=self._cache.slab_bytes * tier.stored_slab_count if tier else 0,
            loaded_bytes=self._cache.slab_bytes * tier.loaded_slab_count if tier else 0,
        )

    def add(self, submission: Submission, adapter: Adapter | None) -> None:
        self.hold(submission, adapter)
        self.stop_holding(submission.id)

    def hold(self, submission: Submission, adapter: Adapter | None) -> None:
        """Take a request that cannot run yet. Until `stop_holding`, others pass it."""
        if self._config.whole_images:
            check_images_fit(submission.images, self._config.token_budget)
        request = Request(submission, adapter)
        if len(self._queue.waiting) + len(self._held) >= self._config.queue_limit:
            error = QueueFullError(f"the queue is full: {self._config.queue_limit} requests wait")
            if (refused := self._queue.refused_for(request)) is None:
                raise error
            self._end(refused, refused.ending(Outcome.FAILED, error=error))
        self._held[request.id] = request

    def stop_holding(self, id: int) -> None:
        if request := self._held.pop(id, None):
            # A call's other choices find their prompt in the cache.
            is_sibling = not isinstance(request.task, Embedding) and request.task.choice > 0
            cached = request.prompt_length - 1 if is_sibling else self._prefill.peek(request)
            self._queue.add(request, request.inputs - cached)

    def cancel(self, id: int) -> None:
        if request := self._resources.find(id):
            self._end(request, request.ending(Outcome.CANCELLED))

    def fail(self, id: int, error: FieldError) -> None:
        if request := self._resources.find(id):
            self._end(request, request.ending(Outcome.FAILED, error=error))

    def supply(self, key: MediaKey, pixels: Pixels) -> None:
        """Those that lack nothing more go back to their places in the queue."""
        for request in self.exchange.answer(key, pixels):
            self.stop_holding(request.id)

    def plan(self) -> Plan | None:
        """Give the next step, or None if nothing can run until a result is committed."""
        for request in self.exchange.overdue():
            self._end(request, request.ending(Outcome.TIMED_OUT))
        step, running_count = PlanBuilder(), len(self._running)
        self._reserve_for_decoding(step)
        total_length = sum([each.computed + each.encoder_length for each in step.decoding])
        decoding = self.cost.decoding(len(step.decoding), total_length)
        budget = StepBudget(self.cost, self._config.token_budget, decoding)
        if self._queue.waiting or self._queue.prefilling:
            # After a preemption for want of pages, nothing more fits.
            self._prefill.schedule(step, budget, admits=len(self._running) == running_count)
        return self._finish(step, budget, decoding)

    def commit(self, plan: Plan, result: StepResult) -> None:
        if result.prompt_logprobs:
            self._commit_prompt_logprobs(plan, result)
        entries = zip(plan.ids, plan.rows, plan.lengths, plan.yields, strict=True)
        running, drawn, logprobs = self._running, result.tokens, result.reply_logprobs
        for id, row, length, expected in entries:
            request = running.get(id) or self._queue.waiting.get(id)
            if request is None:  # it ended while this step was in flight
                continue
            if expected:
                tokens = request.accept(drawn[row], expected)
                self._tokens.append((id, tokens))
                if logprobs and row in logprobs:
                    self._logprobs.append((id, logprobs[row][: len(tokens)]))
                if expected > 1:
                    self._drafts.note(request, expected - 1, len(drawn[row]) - 1)
            if request.outcome is not None and length >= request.prompt_length:
                self._end(request, request.ending(request.outcome, result.embeddings.get(row, ())))

    def report(self) -> Report:
        """Hand over what has happened since the last report."""
        if not self._running:
            self._cache.check_idle()
        report = Report(
            tokens=self._tokens,
            logprobs=self._logprobs,
            endings=self._endings,
            load=self.load,
            pixel_requests=self.exchange.questions(),
        )
        self._tokens, self._logprobs, self._endings = [], [], []
        return report

    def _commit_prompt_logprobs(self, plan: Plan, result: StepResult) -> None:
        ids = dict(zip(plan.rows, plan.ids, strict=True))
        for row, start, entries in result.prompt_logprobs:
            request = self._resources.find(ids[row])
            if request and (fresh := request.accept_logprobs(start, entries)):
                self._logprobs.append((request.id, fresh))

    def _reserve_for_decoding(self, step: PlanBuilder) -> None:
        """Preempt until every decoding request has a page for its next token."""
        prefilling = self._queue.prefilling
        step.decoding = [r for r in self._running.values() if r.computed < r.inputs]
        if prefilling:
            step.decoding = [request for request in step.decoding if request not in prefilling]
        del step.decoding[self._config.token_budget :]
        for request in [r for r in step.decoding if r.inputs > r.pages.covered]:
            self._resources.grow(request, request.inputs, step)

    def _finish(self, step: PlanBuilder, budget: StepBudget, decoding: Work) -> Plan | None:
        for request in step.decoding:
            request.computed += 1
        # One token attends better as a decoding one than as a chunk.
        if step.chunks and self._config.causal:
            for request in [request for request, count in step.chunks.items() if count == 1]:
                del step.chunks[request]
                step.decoding.append(request)
        if not (step.decoding or step.chunks):
            return None
        work = budget.work
        if self._config.max_draft_tokens:
            work = work._replace(drafts=self._add_drafts(step, decoding, budget.tokens))
        self._queue.end_step(self.cost.seconds(work))
        evictions, encodings = self._resources.features.take_work()
        return step.build(
            self._cache,
            work=work,
            evictions=evictions,
            encodings=encodings,
            adapter_loads=self._resources.adapters.take_loads(),
            encoder_plan=self._prefill.encoder.take_plan(),
        )

    def _add_drafts(self, step: PlanBuilder, decoding: Work, tokens: int) -> float:
        """They get only what is left: of the tokens, and of the pages. Give `Work.drafts`."""
        room = min(tokens, self._config.most_draws - len(step.decoding) - len(step.chunks))
        # A drafter has yet to see a request that comes back with a cache hit.
        seen = [request for request in step.decoding if request not in step.admissions]
        requests, count = self._drafts.choose(seen, decoding, room)
        for request in requests:
            end = request.computed + count
            if self._resources.reserve(request, end, step) and self._cache.reserve_drafts(
                request.pages, end, count
            ):
                request.computed = end
                step.drafts[request] = count
        return self._drafts.spend(len(step.drafts), count)

    def _end(self, request: Request, ending: Ending) -> None:
        self._resources.release(request)
        self._endings.append(ending)
