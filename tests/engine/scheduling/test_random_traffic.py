"""Seeded traffic through cramped schedulers, with submissions and cancels between any two steps."""

import random
from dataclasses import replace

import pytest

from tests.engine.driving import Reply, drain, embedding, generation, record, serve
from tests.engine.scheduling.simulation import (
    DRAWN_IDS,
    STATE,
    common_length,
    expected,
    layer,
    observed,
    simulate,
)
from twinpod_engine.api.errors import QueueFullError
from twinpod_engine.api.report import Outcome
from twinpod_engine.api.submission import Caller
from twinpod_engine.cache import host_tier
from twinpod_engine.scheduling import cascade

MODELS = [
    [layer()],
    [layer(window=14)],
    [layer(window=5), layer(window=5), layer()],
    [layer(window=2), layer(), layer(window=7), layer(window=2)],
    [layer(window=4, kv_heads=2)] * 3 + [layer(kv_heads=3)],  # pages cut into runs of tokens
    [STATE, layer(kv_heads=4)],
    [STATE, layer(window=5, kv_heads=4), STATE, layer(kv_heads=4)],
]


class Traffic:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.causal = seed % 8 != 0
        self.page_size, page_count = rng.choice([1, 2, 4]), rng.randint(4, 24)
        self.layers = MODELS[seed % len(MODELS)]
        if STATE in self.layers and self.causal:  # Drafts need long pages, and snapshots many.
            self.page_size, page_count = (8, page_count) if seed % 3 else (2, page_count + 24)
        self.row_count = rng.randint(1, 8)
        self.queue_limit = max(rng.choice([1, 100]), self.row_count)
        self.engine, self.plans = simulate(
            page_count,
            self.page_size,
            self.layers,
            host_pages=(0, 0, 6, 100)[seed // 7 % 4] * self.causal,
            row_count=self.row_count,
            token_budget=rng.choice([1, 3, 8, 100]) if self.causal else 100,
            queue_limit=self.queue_limit,
            caches_prefixes=self.causal and rng.random() < 0.85,
            pause_seconds=rng.choice([0.001, 0.03, 1]),
            causal=self.causal,
            pools_every_token=rng.random() < 0.5,
            min_draft_tokens=seed // 3 % 2,
            max_draft_tokens=seed % 3 * 2 * self.causal,
            has_draft_head=seed % 3 == 2,
            adapter_slots=rng.randint(1, 2),
        )
        self.context = self.engine.capabilities.context_length
        self.tenants, self.has_priorities = "xyz"[: rng.choice([1, 1, 3])], rng.random() < 0.3
        self.replies, self.cancelled = {}, set()

    def run(self):
        for _ in range(120):
            while self.rng.random() < 0.3:
                self._submit()
            if self.replies and self.rng.random() < 0.1:
                id = self.rng.choice(list(self.replies)[-6:])
                self.cancelled.add(id)
                self.engine.cancel(id)
            record(self.engine.step(), self.replies)
        drain(self.engine, self.replies)

    def _submit(self):
        rng = self.rng
        caller = Caller(rng.choice(self.tenants), rng.choice([0, 0, 1, 2]), 0, rng.random() < 0.5)
        if self.has_priorities:
            caller = caller._replace(priority=caller.call and caller.call - 2)
        adapter = rng.choice([*[""] * 6, *"aabc"])
        submission = replace(self._submission(), adapter=adapter, caller=caller)
        is_full = self.engine.load.waiting_count >= self.queue_limit
        try:
            self.engine.submit(submission)
        except QueueFullError:
            assert is_full
        else:
            self.replies[submission.id] = Reply(submission)

    def _submission(self):
        rng, prompt = self.rng, self._prompt()
        salt = rng.choice(["", "", "pepper"])
        if not self.causal or rng.random() < 0.2:
            return embedding(prompt, salt)
        max_tokens = rng.randint(0, min(self.context - len(prompt), 20))
        generated = self._tokens(rng.choice([0, 0, rng.randint(0, max_tokens)]))
        stop_ids = frozenset(self._tokens(rng.randint(0, 1)))
        return generation(prompt, max_tokens, salt=salt, generated=generated, stop_ids=stop_ids)

    def _prompt(self):
        """Most prompts repeat, cut short or continue an earlier conversation."""
        rng, head = self.rng, []
        if self.replies and rng.random() < 0.8:
            earlier = rng.choice(list(self.replies.values())[-4:])
            whole = conversation(earlier)
            head = rng.choice([earlier.submission.prompt, whole, whole[: len(whole) // 2]])
        return [*head, *self._tokens(rng.choice([0, 1, 9]))][: self.context] or [0]

    def _tokens(self, count):
        return self.rng.choices(range(DRAWN_IDS), k=count)


def conversation(reply):
    submission = reply.submission
    return [*submission.prompt, *getattr(submission.task, "generated", ()), *reply.tokens]


def namespace(reply):
    return reply.submission.cache_salt, reply.submission.adapter


@pytest.fixture(scope="module")
def runs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("twinpod_engine.engine._IDLE_SECONDS", 0)
        patch.setattr(host_tier, "_MOST_LOADING_BYTES", 0)
        patch.setattr(host_tier, "_MOST_LOADED_AT_ONCE", 4)
        patch.setattr(cascade, "SHORTEST_PREFIX", 1)
        patch.setattr(cascade, "FEWEST_TOKENS_SAVED", 1)
        runs = [Traffic(seed) for seed in range(280)]
        for traffic in runs:
            traffic.run()
    return runs


def test_the_traffic_reaches_every_mechanism(runs):
    def preempts(traffic):
        admissions = sum(len(plan.admissions) for plan in traffic.plans)
        return admissions > len({id for plan in traffic.plans for id in plan.ids})

    endings = [reply.ending for traffic in runs for reply in traffic.replies.values()]
    assert {ending.outcome for ending in endings} == set(Outcome) - {
        Outcome.DECLINED,
        Outcome.TIMED_OUT,
    }
    assert sum(ending.cached_token_count > 0 for ending in endings) > 500
    for layers in MODELS:
        own = [traffic for traffic in runs if traffic.layers is layers]
        assert sum(preempts(t) and t.engine.load.draft_count > 0 for t in own) > 1
        assert sum(r.ending.cached_token_count > 8 for t in own for r in t.replies.values()) > 20
        assert sum(t.engine.load.loaded_bytes > 0 for t in own) > 2
    assert sum(len(plan.adapter_loads) for traffic in runs for plan in traffic.plans) > 500
    assert sum(any(plan.shared_prefixes for plan in traffic.plans) for traffic in runs) > 20
    loads = [traffic.engine.load for traffic in runs]
    assert sum(0 < load.accepted_draft_count < load.draft_count for load in loads) > 20


def test_every_request_gets_what_it_would_alone(runs):
    for traffic in runs:
        for id, reply in traffic.replies.items():
            if reply.ending.outcome == Outcome.CANCELLED:
                assert id in traffic.cancelled
                assert reply.tokens == expected(reply.submission)[0][: len(reply.tokens)]
            elif reply.ending.outcome == Outcome.FAILED:
                assert (type(reply.ending.error), reply.tokens) == (QueueFullError, [])
            else:
                assert observed(reply) == expected(reply.submission)


def test_a_cache_hit_comes_from_another_request_with_the_same_salt_and_adapter(runs):
    for traffic in runs:
        for reply in traffic.replies.values():
            shared = [
                common_length(reply.submission.prompt, conversation(other))
                for other in traffic.replies.values()
                if other is not reply and namespace(other) == namespace(reply)
            ]
            assert reply.ending.cached_token_count <= max(shared, default=0)


def test_every_page_and_row_can_be_used_again(runs):
    for traffic in runs:
        (largest,) = serve(traffic.engine, embedding([9] * traffic.context))
        assert observed(largest) == expected(largest.submission)
        assert sorted(traffic.engine._scheduler._resources.free_rows) == list(
            range(traffic.row_count)
        )
