"""Fills a step's token masks on threads, and stops the grammars that would hold the step up.

llguidance's own limits count new parser items, and an ambiguous grammar can spend seconds within
them. So each mask is also charged the CPU time of its thread, which a busy machine does not raise.
"""

import math
import os
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher
from llguidance.numpy import allocate_token_bitmask
from numpy.typing import NDArray

# Each mask is free up to a time that grows with the vocabulary: 8 ms for 131,072 tokens. There a
# JSON Schema's mask takes 0.1 to 1 ms, and a very heavy one's up to 6.
FREE_SECONDS = 0.002
FREE_SECONDS_A_TOKEN = 45e-9
SHARED_SECONDS = 0.1  # for all that one step's masks take beyond their free time
_WORKERS = min(math.ceil(0.8 * (os.cpu_count() or 1)), 32)
_MOST_THREADS = 64  # A mask that is given up on keeps its thread until llguidance's limits end it.
_POLL_SECONDS = 0.02
_MOST_PREFIXES = 64  # of one token, among the others


@dataclass(eq=False, slots=True)
class Constraint:
    """One request's grammar, its matcher, and the tokens that the matcher has yet to consume."""

    grammar: str
    matcher: LLMatcher
    unread: list[int] = field(default_factory=list)  # Reading a token can cost as much as a mask.
    drafts: Sequence[int] = ()  # in this step
    forced: list[int] = field(default_factory=list)  # what `find_forced` last found
    # Where the drafts lead the matcher into an error: how many of them do, and that error.
    trap: tuple[int, str] | None = None

    def find_forced(self, count: int, tokens: Sequence[bytes]) -> None:
        """Spell up to `count` tokens of the text that must come next, with the longest that fit."""
        self._catch_up()
        ahead, bits = self.matcher.deep_copy(), allocate_token_bitmask(1, len(tokens))
        self.forced = []
        while len(self.forced) < count:
            ahead.unsafe_compute_mask_ptr(bits.ctypes.data, bits.strides[0])
            if ahead.is_error() or (token := _only_way_on(bits[0], tokens)) is None:
                return
            self.forced.append(token)
            ahead.consume_token(token)

    def fill(self, bits: NDArray[np.int32]) -> None:
        """Fill a row for the next token, and one after each draft that the grammar allows.

        The rows after any other draft are left, since that draft is sure to be rejected.
        """
        self._catch_up()
        self.matcher.unsafe_compute_mask_ptr(bits.ctypes.data, bits.strides[0])
        self.trap = None
        ahead = self.matcher.deep_copy() if self.drafts else self.matcher
        for count, draft in enumerate(self.drafts, 1):
            if not int(bits[count - 1, draft // 32]) >> draft % 32 & 1:
                return
            ahead.consume_token(draft)
            ahead.unsafe_compute_mask_ptr(bits[count:].ctypes.data, bits.strides[0])
            if error := ahead.get_error():
                self.trap = count, error
                return

    def _catch_up(self) -> None:
        self.matcher.consume_tokens(self.unread)
        self.unread.clear()


def _only_way_on(bits: NDArray[np.int32], tokens: Sequence[bytes]) -> int | None:
    """Give the longest token that a mask allows, if every other one begins it."""
    if np.count_nonzero(bits) > _MOST_PREFIXES:
        return None
    allowed = np.unpackbits(bits.view(np.uint8), bitorder="little").nonzero()[0].tolist()
    longest: int | None = max(reversed(allowed), key=lambda id: len(tokens[id]), default=None)
    is_only = longest is not None and all(tokens[longest].startswith(tokens[id]) for id in allowed)
    return longest if is_only else None


class _Job(NamedTuple):
    grammar: str
    run: Callable[[], None]
    free_seconds: float


class MaskFiller:
    def __init__(self, vocabulary_size: int) -> None:
        self._vocabulary_size = vocabulary_size
        self._free_seconds = FREE_SECONDS + FREE_SECONDS_A_TOKEN * vocabulary_size
        self._threads = ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="masks")

    def fill(self, constraints: Sequence[Constraint]) -> tuple[NDArray[np.int32], set[str]]:
        """Give a row of bits for each draw, and the grammars that are too slow. Theirs allow all.

        A slow grammar's matchers may still be at work, and must not be touched again.
        """
        counts = [1 + len(each.drafts) for each in constraints]
        bits = allocate_token_bitmask(sum(counts), self._vocabulary_size)
        jobs = [
            _Job(
                each.grammar,
                partial(each.fill, bits[end - count : end]),
                count * self._free_seconds,
            )
            for each, count, end in zip(constraints, counts, accumulate(counts), strict=True)
        ]
        if too_slow := self._run(_MaskJobs(jobs)):
            bits = bits.copy()  # A thread that was left behind will yet write to the original.
            bits[np.repeat([each.grammar in too_slow for each in constraints], counts)] = -1
        return bits, too_slow

    def find_forced(
        self, constraints: Sequence[Constraint], count: int, tokens: Sequence[bytes]
    ) -> set[str]:
        """Give the grammars that are too slow, as `fill` does."""
        free = count * self._free_seconds
        jobs = [_Job(c.grammar, partial(c.find_forced, count, tokens), free) for c in constraints]
        return self._run(_MaskJobs(jobs))

    def _run(self, step: "_MaskJobs") -> set[str]:
        # Passing the GIL around costs about two usual masks for each thread. So n masks on t
        # threads take n / t + 2t, which is least at t = sqrt(n / 2).
        count = min(math.ceil(math.sqrt(len(step.waiting) / 2)), _WORKERS)
        workers = [self._threads.submit(step.work) for _ in range(count)]
        while True:
            ended, running = wait(workers, _POLL_SECONDS)
            for worker in ended:
                worker.result()
            with step.lock:
                # A thread cannot be stopped, so one that is deep in a slow grammar is left behind.
                stuck_count = step.count_stuck_threads()
                if not step.waiting and stuck_count == len(step.filling):
                    return set(step.too_slow)
                if step.waiting and stuck_count == len(running):
                    workers.append(self._threads.submit(step.work))


class _MaskJobs:
    """One step's masks, as a queue that threads take from, and the CPU time that they have used.

    When the shared time runs out, the grammar that took the most of it is stopped.
    """

    def __init__(self, jobs: Sequence[_Job]) -> None:
        self.lock = threading.Lock()
        self.waiting = deque(jobs)
        # By thread: a grammar, and the thread's time at which its job stops being free.
        self.filling: dict[int, tuple[str, float]] = {}
        self.too_slow: set[str] = set()
        self._overruns = defaultdict[str, float](float)

    def work(self) -> None:
        """Fill masks on this thread, until none is waiting."""
        thread = threading.get_ident()
        while job := self._move_on(thread):
            job.run()

    def count_stuck_threads(self) -> int:
        """Count those at a slow grammar. An unfinished mask can prove its grammar slow."""
        if sys.platform == "linux":  # macOS cannot read another thread's clock.
            for thread, (grammar, due) in self.filling.items():
                overrun = time.clock_gettime(time.pthread_getcpuclockid(thread)) - due
                if overrun > SHARED_SECONDS:
                    self._charge(grammar, overrun)
        return sum(grammar in self.too_slow for grammar, _ in self.filling.values())

    def _move_on(self, thread: int) -> _Job | None:
        """Charge for the thread's last job, and give it the next."""
        now = time.thread_time()
        with self.lock:
            if last := self.filling.pop(thread, None):
                grammar, due = last
                self._charge(grammar, now - due)
            while self.waiting:
                job = self.waiting.popleft()
                if job.grammar not in self.too_slow:
                    self.filling[thread] = job.grammar, now + job.free_seconds
                    return job
        return None

    def _charge(self, grammar: str, overrun: float) -> None:
        if overrun <= 0 or grammar in self.too_slow:
            return
        self._overruns[grammar] += overrun
        while sum(self._overruns.values()) > SHARED_SECONDS:
            slowest = max(self._overruns, key=self._overruns.__getitem__)
            self.too_slow.add(slowest)
            del self._overruns[slowest]
