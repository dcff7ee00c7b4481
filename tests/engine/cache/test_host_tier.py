"""Pages that the device has lost come back from the host. The simulation has copies in flight."""

from dataclasses import replace

import pytest

from tests.engine.driving import assert_refused, generation, random_tokens, serve, spy, start_on_cpu
from tests.engine.parallel.team import Team
from tests.engine.scheduling.simulation import simulate
from tests.tiny_models import MIXED_WINDOWS, save_tiny_model
from twinpod_engine.api.submission import Caller
from twinpod_engine.cache import host_tier, sizing
from twinpod_engine.running.runner import Runner

PAGE = 16
SMALL = {"num_gpu_blocks_override": 8, "kv_offloading_size": 0.01, "max_model_len": 7 * PAGE}
CHAT = random_tokens(5 * PAGE + 3)


def evict_everything(engine):
    for seed in (1, 2):
        serve(engine, generation(random_tokens(7 * PAGE - 1, seed), 1))


@pytest.mark.parametrize(
    ("settings", "options"),
    [({}, {}), ({}, {"kv_cache_dtype": "fp8"}), (MIXED_WINDOWS, {})],
    ids=["plain", "fp8", "windows"],
)
def test_an_evicted_prompt_is_restored_and_not_computed(tmp_path, settings, options):
    save_tiny_model(tmp_path, **settings)
    engine = start_on_cpu(tmp_path, **SMALL, **options)
    [first] = serve(engine, generation(CHAT, 6, logprobs=0))
    evict_everything(engine)

    with spy(Runner, "launch") as launch:
        again = serve(engine, generation(CHAT, 6, logprobs=0), generation(CHAT, 6))

    assert [reply.ending.cached_token_count for reply in again] == [5 * PAGE] * 2
    assert sum(sum(call.args[1].counts) for call in launch.call_args_list) == 2 * (3 + 5)
    assert [reply.tokens for reply in again] == [first.tokens] * 2
    own = [[entry.own for entry in reply.logprobs] for reply in (first, again[0])]
    assert own[1] == pytest.approx(own[0], abs=1e-4)
    assert 0 < engine.load.loaded_bytes < engine.load.stored_bytes


@pytest.fixture
def crowded(monkeypatch):
    """A simulated engine that any load keeps busy, its plans, and chats that the host has.

    The device has only the last two.
    """
    monkeypatch.setattr(host_tier, "_MOST_LOADING_BYTES", 0)
    engine, plans = simulate(page_count=16, host_pages=100)
    chats = [generation(random_tokens(25, seed), 1) for seed in range(5)]
    serve(engine, generation([0], 20))  # The host's memory comes with the steps.
    for chat in chats:
        serve(engine, chat)
    plans.clear()
    return engine, plans, chats


def test_a_prompt_on_the_device_passes_one_whose_loads_would_only_queue(crowded):
    engine, plans, chats = crowded
    replies = serve(engine, *chats)
    assert [reply.ending.cached_token_count for reply in replies] == [24] * 5
    assert plans[0].ids == [chats[4].id]


@pytest.mark.parametrize(("tenant", "admitted"), [("first", 1), ("second", 2)])
def test_only_a_keys_own_loads_make_it_wait(crowded, tenant, admitted):
    engine, _, chats = crowded
    for chat, name in zip(chats, ("first", tenant), strict=False):
        engine.submit(replace(chat, caller=Caller(name)))
    assert engine.step().load.running_count == admitted


def test_without_the_tier_it_is_computed_again(mistral):
    engine = start_on_cpu(mistral.folder, **SMALL | {"kv_offloading_size": 0})
    serve(engine, generation(CHAT, 1))
    evict_everything(engine)
    assert serve(engine, generation(CHAT, 1))[0].ending.cached_token_count == 0


def test_another_salt_finds_nothing_on_the_host(mistral):
    engine = start_on_cpu(mistral.folder, **SMALL)
    serve(engine, generation(CHAT, 1))
    evict_everything(engine)
    assert serve(engine, generation(CHAT, 1, salt="other"))[0].ending.cached_token_count == 0


def test_a_size_that_the_machine_cannot_hold_is_refused(mistral):
    assert_refused(mistral.folder, "--kv-offloading-size is 99999.0 GiB", kv_offloading_size=99999)


def test_so_is_one_past_the_limit_of_its_container(mistral, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(f"{2**30}\n")
    (tmp_path / "memory.stat").write_text(f"anon {2**29}\nfile {2**29}\n")
    monkeypatch.setattr(sizing, "_CGROUP_FILES", [(tmp_path / "memory.max", "anon")])
    assert_refused(mistral.folder, "has 0.5 GiB of memory to spare", kv_offloading_size=0.75)


def test_it_needs_the_prefix_cache(mistral):
    assert_refused(mistral.folder, "the prefix cache", **SMALL, enable_prefix_caching=False)


def restore(engine):
    [first] = serve(engine, generation(CHAT, 6))
    evict_everything(engine)
    return first, *serve(engine, generation(CHAT, 6))


def test_each_rank_restores_its_own_heads(tmp_path):
    save_tiny_model(tmp_path)
    with Team(tmp_path, 2, **SMALL) as team:
        first, again = team.run(tmp_path, restore)
    assert (again.tokens, again.ending.cached_token_count) == (first.tokens, 5 * PAGE)
