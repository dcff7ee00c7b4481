"""Admits waiting requests, and gives prompts their chunks of what a step has left."""

from operator import attrgetter

from twinpod_engine.api.submission import Adapter, Embedding
from twinpod_engine.scheduling.budget import StepBudget
from twinpod_engine.scheduling.config import SchedulerConfig
from twinpod_engine.scheduling.encoder import EncoderBatch
from twinpod_engine.scheduling.images import chunk_with_whole_images
from twinpod_engine.scheduling.plan_builder import PlanBuilder
from twinpod_engine.scheduling.request import Request
from twinpod_engine.scheduling.resources import Resources
from twinpod_engine.scheduling.tenant import Turn


class Prefill:
    def __init__(self, config: SchedulerConfig, resources: Resources) -> None:
        self._config, self._resources = config, resources
        self._cache, self._queue = resources.cache, resources.queue
        self.encoder = EncoderBatch()

    def schedule(self, step: PlanBuilder, budget: StepBudget, admits: bool) -> None:
        """Give prompts their turns, until one finds no room in the budget."""
        if self._queue.would_see_a_pause(step.decoding):
            budget.bound(self._config.pause_seconds)
        for turn in self._queue.turns(admits):
            request = turn.request
            if budget.tokens <= 0:
                break
            if request.row is None and not self._admit(turn, step, budget):
                continue
            if self._cache.is_restoring(request.pages):
                if request in step.admissions:
                    self._resources.reserve(request, request.computed + 1, step)
                    self._resources.restoring.take_over(request, step)
                continue
            context, left = request.computed, request.inputs - request.computed
            count = budget.allow(left, context, whole=not self._config.causal)
            if self._config.whole_images:
                count = chunk_with_whole_images(request, count, budget.tokens)
            if count == 0 or not self._encoder_fits(request, budget):
                break
            if not self._resources.grow(request, context + count, step):
                continue
            is_cut = count < left
            if request.held_images:
                count = self._resources.features.allow(request, count)
            if count:
                if request in self._resources.restoring.admissions:
                    step.take_over(request, self._resources.restoring)
                request.computed += count
                step.chunks[request] = count
                seconds = budget.spend(count, context, ends_prompt=count == left)
                self._queue.advance(turn, seconds + self._encode(request, budget))
            if count > 1:  # The very next request can then share these pages, and not compute them.
                self._cache.publish(request.pages, request.verified)
            if is_cut:
                break

    def _admit(self, turn: Turn, step: PlanBuilder, budget: StepBudget) -> bool:
        """Give a waiting request a row and its cached prefix.

        If it lacks what all need, a row or pages or time, no one is admitted after it.
        """
        request = turn.request
        if request.known > len(request.tokens):  # It was preempted with a token in flight.
            self._queue.admits = False
            return False
        if (adapter := request.adapter) and not self._may_use(adapter, step):
            return False
        if request.key.images and not step.takes_images:
            return False
        if self._waits_for_host(request):
            return False
        preemptions = self._resources.preemption_count
        if (computed := self._find_room(turn, step)) is None:
            self._queue.admits = False
            return False
        # One that has preempted another does not wait, or the other would take the room again.
        may_wait = self._resources.preemption_count == preemptions and self._config.causal
        waits = may_wait and self._gains_by_waiting(request, step)
        if waits or not self._may_begin(request, computed, step, budget):
            self._cache.release(request.pages, computed)
            return False

        step.admissions[request] = self._resources.start(turn, computed)
        return True

    def _waits_for_host(self, request: Request) -> bool:
        """Loads count in no share, so each tenant may always have one request's under way."""
        tenants = (each.caller.tenant for each in self._resources.restoring.admissions)
        return self._cache.should_wait_for_host(request.pages) and request.caller.tenant in tenants

    def _find_room(self, turn: Turn, step: PlanBuilder) -> int | None:
        """Give the cached tokens, which it then holds. Preempt any who must yield to it."""
        request, skippable = turn.request, self._skippable(turn.request)
        while True:
            if self._resources.free_rows:
                computed = self._cache.look_up(request.pages, skippable, request.inputs)
                if computed is not None:
                    return computed
            victim = self._queue.victim_for(turn)
            if victim is None or step.is_settled(victim):
                return None
            self._resources.preempt(victim, step)

    def _gains_by_waiting(self, request: Request, step: PlanBuilder) -> bool:
        """Passing a prompt that is about to compute the same pages would compute them twice."""
        ahead = (map(attrgetter("pages"), each) for each in (self._queue.prefilling, step.chunks))
        return self._cache.will_share(request.pages, *ahead)

    def _may_begin(
        self, request: Request, computed: int, step: PlanBuilder, budget: StepBudget
    ) -> bool:
        fits = budget.allow(request.inputs - computed, computed, whole=not self._config.causal)
        if not (fits and self._encoder_fits(request, budget)):
            self._queue.admits = False
            return False
        if request.pages.needs_encoder and (lacking := self.encoder.lacking(request)):
            self._resources.ask_for_pixels(request, lacking)
            return False
        return not request.key.images or self._hold_images(request, computed, step)

    def _may_use(self, adapter: Adapter, step: PlanBuilder) -> bool:
        if self._resources.adapters.has_room(adapter):
            return adapter.digest != step.closed_adapter
        step.closed_adapter = step.closed_adapter or self._resources.adapters.soonest_free()
        return False

    def _hold_images(self, request: Request, computed: int, step: PlanBuilder) -> bool:
        """Hold the features of all images past the `computed` tokens, or ask for their pixels."""
        lacking = self._resources.features.lacking(request, computed)
        if lacking and self._resources.ask_for_pixels(request, lacking):
            return False
        step.takes_images = not lacking and self._resources.features.hold(request, computed)
        return step.takes_images

    def _encoder_fits(self, request: Request, budget: StepBudget) -> bool:
        needs = request.pages.needs_encoder
        return not needs or budget.allow(request.encoder_length, 0, whole=True) > 0

    def _encode(self, request: Request, budget: StepBudget) -> float:
        """Have the encoder run before the request's first chunk. Give the predicted seconds."""
        if not request.pages.needs_encoder:
            return 0
        self.encoder.add(request)
        self._cache.publish_encoding(request.pages)
        return budget.spend(request.encoder_length, 0, ends_prompt=False)

    def _skippable(self, request: Request) -> int:
        reads_every_state = self._config.pools_every_token and isinstance(request.task, Embedding)
        return 0 if reads_every_state else request.skippable

    def peek(self, request: Request) -> int:
        return self._cache.peek(request.pages, min(self._skippable(request), len(request.tokens)))
