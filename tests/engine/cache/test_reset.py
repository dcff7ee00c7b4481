"""Emptying the prefix cache, while idle and between any two steps."""

import pytest

from tests.engine.driving import (
    Reply,
    drain,
    generation,
    random_tokens,
    record,
    serve,
    start_on_cpu,
)
from tests.tiny_models import MIXED_WINDOWS, save_tiny_model
from twinpod_engine.api.commands import CommandResult, ResetPrefixCache
from twinpod_engine.cache import host_tier

CHAT = random_tokens(83)


def test_a_reset_empties_both_tiers_even_while_pages_are_being_stored(mistral):
    engine = start_on_cpu(mistral.folder, kv_offloading_size=0.01)
    for waits_for_stores in (True, False):
        engine.submit(generation(CHAT, 1))
        while not engine.step().endings:
            pass
        if waits_for_stores:
            drain(engine, {})
        engine.execute(ResetPrefixCache(id=7))
        assert engine.step().command_results == [CommandResult(7)]
        drain(engine, {})
        assert serve(engine, generation(CHAT, 1))[0].ending.cached_token_count == 0
        engine.execute(ResetPrefixCache(id=8))


@pytest.mark.parametrize("settings", [{}, MIXED_WINDOWS], ids=["plain", "windows"])
def test_running_requests_are_unharmed(tmp_path, settings):
    save_tiny_model(tmp_path, **settings)
    engine = start_on_cpu(tmp_path, kv_offloading_size=0.01, max_num_batched_tokens=32)
    [expected] = serve(engine, generation(CHAT, 20))
    replies = {each.id: Reply(each) for each in (generation(CHAT, 20), generation(CHAT, 20))}
    for reply in replies.values():
        engine.submit(reply.submission)
    while not all(reply.ending for reply in replies.values()):
        record(engine.step(), replies)
        engine.execute(ResetPrefixCache(id=0))
    drain(engine, replies)
    assert [reply.tokens for reply in replies.values()] == [expected.tokens] * 2


def test_pages_that_have_yet_to_arrive_are_not_stored_after_a_reset(mistral, monkeypatch):
    monkeypatch.setattr(host_tier, "_MOST_LOADED_AT_ONCE", 2)
    sizes = {"num_gpu_blocks_override": 16, "max_model_len": 200, "kv_offloading_size": 0.01}
    engine, chat = start_on_cpu(mistral.folder, **sizes), random_tokens(161)

    def evict_everything(seeds):
        for seed in seeds:
            serve(engine, generation(random_tokens(170, seed), 1))

    [expected] = serve(engine, generation(chat, 8))
    evict_everything(range(1, 4))
    replies = {each.id: Reply(each) for each in (generation(chat, 8), generation(chat, 8))}
    for reply in replies.values():
        engine.submit(reply.submission)
    engine.step()
    engine.execute(ResetPrefixCache(id=0))
    for id in replies:
        engine.cancel(id)
    drain(engine, replies)
    evict_everything(range(4, 7))

    assert serve(engine, generation(chat, 8))[0].tokens == expected.tokens
