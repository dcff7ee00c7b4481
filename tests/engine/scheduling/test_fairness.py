"""Who goes first, and how long steps are, on a simulated device with a simulated clock."""

import random
from collections import Counter
from dataclasses import replace
from itertools import count

import pytest

from tests.engine.driving import Reply, drain, embedding, generation, random_tokens, record, serve
from tests.engine.scheduling.simulation import RATES, expected, observed, seconds_for, simulate
from twinpod_engine.api.errors import QueueFullError
from twinpod_engine.api.submission import Caller
from twinpod_engine.scheduling.cost import Work

_seeds = count()


def asking(length, max_tokens=1, **caller):
    prompt = random_tokens(length, next(_seeds))
    return replace(generation(prompt, max_tokens), caller=Caller(**caller))


class Server:
    def __init__(self, page_count=1024, **config):
        self.engine, self.plans = simulate(page_count, **config)
        self.replies = {}

    def submit(self, *submissions):
        for submission in submissions:
            self.engine.submit(submission)
            self.replies[submission.id] = Reply(submission)

    def step(self, count=1):
        for _ in range(count):
            record(self.engine.step(), self.replies)

    def steps_to_first_token(self, submission):
        self.submit(submission)
        for steps in range(1, 1000):
            self.step()
            if self.replies[submission.id].tokens:
                return steps
        pytest.fail("it starves")

    def finish(self):
        """Whatever was preempted or passed, every reply is the one that it would be alone."""
        drain(self.engine, self.replies)
        for reply in self.replies.values():
            assert observed(reply) == expected(reply.submission)


@pytest.mark.parametrize("error", [1, 0.3, 3], ids=["known", "slower", "faster"])
def test_beside_a_stream_steps_take_the_pause_whatever_the_context_and_the_device(error):
    rates = Work(*(rate * error for rate in RATES))
    server = Server(token_budget=512, pause_seconds=0.1, rates=rates)
    server.submit(asking(3, 90, streams=True))
    server.step(2)
    server.submit(asking(2500))
    server.finish()
    chunked = [plan for plan in server.plans if 0 < plan.decode_count < len(plan.ids)][10:-1]
    assert all(0.085 < seconds_for(plan) < 0.115 for plan in chunked)
    assert chunked[0].counts[-1] > chunked[-1].counts[-1]


@pytest.mark.parametrize(("streams", "prompts"), [(False, 1), (True, 40)], ids=["unseen", "deep"])
def test_steps_take_the_whole_budget_when_no_one_streams_or_the_queue_is_deep(streams, prompts):
    server = Server(token_budget=256, pause_seconds=0.02)
    server.submit(asking(3, 40, streams=streams))
    server.step(2)
    server.submit(*(asking(300) for _ in range(prompts)))
    server.step()
    assert sum(server.plans[-1].counts) == 256


def test_one_keys_deep_queue_does_not_lengthen_the_steps_of_another():
    server = Server(token_budget=256, pause_seconds=0.05)
    server.submit(asking(3, 40, tenant="light"), *(asking(300, tenant="heavy") for _ in range(40)))
    server.step(10)
    assert max(map(seconds_for, server.plans)) < 0.055


def test_planning_waits_for_arrivals_only_while_someone_streams():
    for streams in (False, True):
        server = Server()
        server.submit(asking(60, 5, streams=streams))
        server.step()
        slack, step = server.engine.slack, seconds_for(server.plans[0])
        assert 0.5 * step < slack < step if streams else slack == 0


@pytest.mark.parametrize(
    "launch_seconds",
    [lambda plan: 0.05 * (sum(plan.counts) > 50), lambda plan: 0.05],
    ids=["long steps", "all steps"],
)
def test_waiting_for_arrivals_costs_no_time_when_launches_are_slow(launch_seconds):
    server = Server(token_budget=512, pause_seconds=0.1, launch_seconds=launch_seconds)
    runner = server.engine._runner
    server.submit(asking(3, 90, streams=True))
    for step in range(80):
        server.submit(*[asking(200)] * (step % 10 == 5))
        runner.now += server.engine.slack
        server.step()
    busy = sum(max(seconds_for(plan), launch_seconds(plan)) for plan in server.plans)
    assert runner.now < 1.02 * busy


def test_a_short_prompt_passes_a_long_one():
    server = Server()
    server.submit(asking(1000))
    server.step(2)
    assert server.steps_to_first_token(asking(10)) == 2
    server.finish()


def test_a_long_prompt_that_is_cached_counts_as_short():
    server = Server()
    server.submit(first := asking(900))
    server.finish()
    server.submit(asking(500))
    server.step(2)
    assert server.steps_to_first_token(generation([*first.prompt, 5], 1)) == 2


def test_a_prompt_does_not_pass_one_that_is_computing_its_prefix():
    server, document = Server(), random_tokens(400)
    server.submit(generation(document + random_tokens(200), 1))
    server.step(2)
    server.submit(generation([*document, 5], 1))
    server.finish()
    assert sum(sum(plan.counts) for plan in server.plans) == 601


def test_a_long_prompt_finishes_under_a_flood_of_short_ones():
    server = Server(row_count=32)
    server.submit(long := asking(400))
    for _ in range(400):
        server.submit(*(asking(16) for _ in range(8 - server.engine.load.waiting_count)))
        server.step()
        if server.replies[long.id].ending:
            break
    assert server.replies[long.id].ending


@pytest.mark.parametrize("tenant", ["heavy", "light"], ids=["same key", "other key"])
@pytest.mark.parametrize("load", ["choices", "long prompt", "embeddings"])
def test_a_small_request_passes_a_large_call(load, tenant):
    server, caller = Server(), Caller("heavy", call=1)
    large = {
        "choices": [generation([1, 2, 3], 30, choice=choice) for choice in range(64)],
        "long prompt": [generation(random_tokens(1000), 1)],
        "embeddings": [embedding(random_tokens(12, seed)) for seed in range(300)],
    }
    server.submit(*(replace(each, caller=caller) for each in large[load]))
    server.step(3)
    assert server.steps_to_first_token(asking(10, tenant=tenant)) <= 3
    server.finish()


def test_a_lower_priority_goes_first_and_preempts_within_its_key_alone():
    server = Server(row_count=2)
    server.submit(asking(4, 30, tenant="a"), other := asking(4, 30, tenant="b", priority=5))
    server.step(3)
    server.submit(late := asking(4, tenant="a", priority=1))
    assert server.steps_to_first_token(asking(20, tenant="a", priority=-1)) == 2
    assert not server.replies[late.id].tokens
    assert all(other.id in plan.ids for plan in server.plans)
    server.finish()
    assert server.engine.load.preemption_count == 1


def test_no_priority_takes_another_keys_share():
    server = Server(row_count=4)
    server.submit(*(asking(4, 20, tenant="b", priority=9) for _ in range(4)))
    server.step(3)
    server.submit(*(asking(4, 20, tenant="a", priority=-9) for _ in range(9)))
    server.step(10)
    assert tenants_in(server, server.plans[-1]) == {"a": 2, "b": 2}
    server.finish()


def tenants_in(server, plan):
    return Counter(server.replies[id].submission.caller.tenant for id in plan.ids)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("scarce", "config", "lengths", "max_tokens"),
    [
        ("rows", {"row_count": 12}, (2, 4), 25),
        ("pages", {"row_count": 64, "page_count": 150}, (20, 40), 60),
        ("steps", {"row_count": 64}, (50, 100), 1),
    ],
    ids=["rows", "pages", "steps"],
)
def test_shares_converge_however_much_each_key_queues(scarce, config, lengths, max_tokens, seed):
    rng, server, backlogs = random.Random(seed), Server(**config), {"a": 60, "b": 25, "c": 12}
    for step in range(260):
        replies = server.replies.values()
        open = Counter(r.submission.caller.tenant for r in replies if r.ending is None)
        for tenant in "a" if step < 20 else backlogs:
            for _ in range(backlogs[tenant] - open[tenant]):
                server.submit(asking(rng.randint(*lengths), max_tokens, tenant=tenant))
        server.step()

    used = Counter()
    for plan in server.plans[60:]:
        amounts = {"rows": [1] * len(plan.ids), "pages": plan.lengths, "steps": plan.counts}[scarce]
        for id, amount in zip(plan.ids, amounts, strict=True):
            used[server.replies[id].submission.caller.tenant] += amount
    assert all(0.28 < used[tenant] / used.total() < 0.39 for tenant in backlogs)


@pytest.mark.parametrize("heavy", [{"tenant": "heavy"}, {"call": 1}, {"priority": 1}], ids=str)
def test_a_full_queue_refuses_the_heaviest_user_first(heavy):
    engine, _ = simulate(queue_limit=4)
    queued, light = [asking(3, **heavy) for _ in range(4)], asking(3)
    replies = {submission.id: Reply(submission) for submission in [*queued, light]}
    for reply in replies.values():
        engine.submit(reply.submission)
    with pytest.raises(QueueFullError):
        serve(engine, asking(3, **heavy))
    drain(engine, replies)
    refused = [id for id, reply in replies.items() if reply.ending.error]
    assert refused == [queued[-1].id]
    assert observed(replies[light.id]) == expected(light)
