"""What requests hold: a place in the queue, or a row with its pages, features and adapter slot."""

from twinpod_engine.api.submission import MediaKey
from twinpod_engine.cache.kv_cache import KVCache
from twinpod_engine.scheduling.adapters import AdapterSlots
from twinpod_engine.scheduling.config import SchedulerConfig
from twinpod_engine.scheduling.images import FeatureCache, PixelExchange
from twinpod_engine.scheduling.plan import Admission
from twinpod_engine.scheduling.plan_builder import PlanBuilder
from twinpod_engine.scheduling.queue import FairQueue
from twinpod_engine.scheduling.request import Request
from twinpod_engine.scheduling.tenant import Turn


class Resources:
    """A request is *held* until it can run, then *waiting* in the queue, then *running*."""

    def __init__(self, config: SchedulerConfig, cache: KVCache) -> None:
        self.cache = cache
        self.queue = FairQueue(config.row_count, cache.token_count)
        self.exchange = PixelExchange()
        self.features = FeatureCache(config.image_cache_tokens, config.token_budget)
        self.adapters = AdapterSlots(config.adapter_slots)
        self.free_rows = list(reversed(range(config.row_count)))
        self.held: dict[int, Request] = {}
        self.running: dict[int, Request] = {}  # oldest first
        # Requests that have a row, and wait for pages from the host. The runner does not know yet.
        self.restoring = PlanBuilder()
        self.stream_count = 0  # among the running requests
        self.preemption_count = 0

    def start(self, turn: Turn, computed: int) -> Admission:
        """Give a row to a waiting request, which holds the pages of `computed` tokens."""
        request = turn.request
        self.running[request.id] = request
        self.queue.start(turn)
        self.stream_count += request.caller.streams
        request.admit(row := self.free_rows.pop(), computed)
        return Admission(
            row=row,
            tokens=request.tokens[:],
            prompt_length=request.prompt_length,
            computed=computed,
            task=request.task,
            salt=request.key.salt,
            images=request.key.images,
            adapter_slot=self.adapters.hold(request.adapter) if request.adapter else None,
            encoder_length=request.encoder_length,
            virtual_tokens=request.virtual_tokens,
        )

    def find(self, id: int) -> Request | None:
        return self.running.get(id) or self.queue.waiting.get(id) or self.held.get(id)

    def grow(self, request: Request, end: int, step: PlanBuilder) -> bool:
        """Get the pages for `end` tokens, by preempting if none is left. It may be the victim."""
        while request.row is not None and not self.reserve(request, end, step):
            if step.is_settled(victim := self.queue.victim()):
                return False
            self.preempt(victim, step)
        return request.row is not None

    def reserve(self, request: Request, end: int, step: PlanBuilder) -> bool:
        assert request.row is not None
        if end <= request.pages.covered:
            return True
        grants = self.cache.reserve(request.pages, request.row, request.verified, end)
        builder = self.restoring if request in self.restoring.admissions else step
        builder.page_grants += grants or ()
        return grants is not None

    def preempt(self, request: Request, step: PlanBuilder) -> None:
        self.preemption_count += 1
        step.drop(request)
        self.release(request)
        self.queue.add(request, request.inputs)

    def release(self, request: Request) -> None:
        """Every way of leaving comes through here: an ending, a cancel and a preemption."""
        if request.row is None:
            self.exchange.forget(request)
            if self.held.pop(request.id, None) is None:
                self.queue.remove(request)
            return
        if request in self.restoring.admissions:
            self.restoring.drop(request)
        del self.running[request.id]
        self.queue.stop(request)
        self.stream_count -= request.caller.streams
        self.free_rows.append(request.row)
        self.features.release(request)
        if request.adapter:
            self.adapters.release(request.adapter)
        self.cache.release(request.pages, request.verified)
        request.row, request.computed = None, 0

    def ask_for_pixels(self, request: Request, lacking: set[MediaKey]) -> bool:
        """Asking for no more requests' pixels than could run bounds the memory that they take."""
        if may_ask := len(self.exchange.waiting) < len(self.free_rows):
            self.queue.remove(request)
            self.held[request.id] = request
            self.exchange.wait(request, lacking)
        return may_ask
