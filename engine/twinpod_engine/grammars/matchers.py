"""Where each request stands in its grammar, and so which tokens it may draw next."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate

from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

from twinpod_engine.grammars.compiler import Compiler
from twinpod_engine.report import Report
from twinpod_engine.scheduling.plan import Masks, Plan
from twinpod_engine.submission import Generation

_THREADS = 4


class Matchers:
    """They go by request and not by row, so a preemption changes nothing here."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        # A new grammar can take seconds, and a known one must not wait behind it.
        self._new_threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="new-grammars")
        self._known_threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="known-grammars")
        self._masking_threads = LLExecutor()  # on most of the cores
        self._compiling: dict[int, Future[LLMatcher]] = {}
        self._matchers: dict[int, LLMatcher] = {}

    def start_compiling(self, id: int, task: Generation) -> None:
        assert task.grammar is not None
        threads = self._known_threads if self._compiler.knows(task.grammar) else self._new_threads
        self._compiling[id] = threads.submit(self._compiler.matcher, task.grammar, task.generated)

    def compiled(self) -> Iterator[tuple[int, str | None]]:
        """Give each request whose compiling has ended since the last call, and any error."""
        for id in [id for id, future in self._compiling.items() if future.done()]:
            future = self._compiling.pop(id)
            if error := future.exception():
                yield id, str(error)
            else:
                self._matchers[id] = future.result()
                yield id, None

    def constrain(self, plan: Plan) -> bool:
        return bool(self._matchers) and not self._matchers.keys().isdisjoint(plan.ids)

    def follow(self, report: Report) -> None:
        for id, tokens in report.tokens if self._matchers else ():
            if matcher := self._matchers.get(id):
                matcher.consume_tokens(list(tokens))
        for ending in report.endings:
            self._matchers.pop(ending.id, None)
            if future := self._compiling.pop(ending.id, None):
                future.cancel()

    def masks(self, plan: Plan) -> tuple[Masks | None, dict[int, str]]:
        """Call this once every earlier token is followed. Also gives the matchers' errors."""
        draws = zip(plan.ids, plan.yields, accumulate(plan.yields), strict=True)
        ids = {end - 1: id for id, count, end in draws if count and id in self._matchers}
        if not ids:
            return None, {}
        matchers = [self._matchers[id] for id in ids.values()]
        bits = allocate_token_bitmask(len(ids), self._compiler.size)
        jobs = [(matcher, index) for index, matcher in enumerate(matchers)]
        fill_next_token_bitmask_par(self._masking_threads, jobs, bits)
        errors = {id: error for id in ids.values() if (error := self._matchers[id].get_error())}
        return Masks(list(ids), bits), errors
