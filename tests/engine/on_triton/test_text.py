import gc
import re
import time
from collections import Counter
from dataclasses import replace

import pytest
import torch

from tests.engine.driving import embedding, generation
from tests.engine.grammars.spelling import EOS, VOCABULARY, text_of
from tests.engine.on_triton.rigs import (
    CACHE_PAGES,
    CONTEXT_PAGES,
    GIB,
    STEP_PAGES,
    noting_compiles,
    on_gpu_only,
    save_checkpoint,
)
from twinpod_engine.api.errors import StartError
from twinpod_engine.api.report import Outcome
from twinpod_engine.api.submission import Sampling
from twinpod_engine.scheduling import cascade
from twinpod_kernels.kernel_set import pytorch_kernels, triton_kernels
from twinpod_kernels.norm import Norm
from twinpod_kernels.sampling.reference import pack_settings


@pytest.fixture(scope="module")
def mistral(machine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    return save_checkpoint(machine, folder, "mistral", sliding_window=None, **machine.decoder_sizes)


@pytest.fixture(scope="module")
def rig(start, mistral):
    return start(mistral)


def mixed_batch(machine, seed):
    """The longest prompt takes several steps, during which the others decode and end."""
    shapes = [(0, 3), (1, 2), (2.5, 1), (40.5, 2)]
    return [generation(machine.tokens(pages, seed), n * machine.page) for pages, n in shapes]


def test_one_request_gets_the_greedy_tokens_of_transformers(machine, mistral, rig):
    mistral.assert_greedy(rig.serve(generation(machine.tokens(2.5), 2 * machine.page)))


def test_a_prompt_in_chunks_runs_beside_requests_that_decode(machine, mistral, rig):
    mistral.assert_greedy(rig.serve(*mixed_batch(machine, seed=1)))
    assert sum(0 < plan.decode_count < len(plan.rows) for plan in rig.plans) >= 2


def test_a_second_turn_reuses_the_prompt_and_the_reply_of_the_first(machine, mistral, rig):
    prompt = machine.tokens(5)
    (first,) = rig.serve(generation(prompt, machine.page + 1))
    (second,) = rig.serve(generation(prompt + first.tokens + machine.tokens(1), machine.page))
    assert second.ending.cached_token_count == 6 * machine.page
    mistral.assert_greedy([first, second])


@pytest.mark.slow
def test_preempted_requests_go_on_where_they_were(machine, mistral, rig):
    prompts = [machine.tokens(pages, seed=2) for pages in (6, 5, 4, CACHE_PAGES - 19)]
    replies = rig.serve(*(generation(prompt, 3 * machine.page) for prompt in prompts))
    assert sum(len(plan.admissions) for plan in rig.plans) > len(prompts)
    mistral.assert_greedy(replies)


def test_groups_of_requests_read_their_shared_prefixes_once(machine, mistral, rig, monkeypatch):
    monkeypatch.setattr(cascade, "SHORTEST_PREFIX", 2 * machine.page)
    monkeypatch.setattr(cascade, "FEWEST_TOKENS_SAVED", 1)
    long, middling, short = (machine.tokens(pages, seed=3) for pages in (33, 8, 3))
    heads = [long, middling, short, long, [], middling, short, long]
    prompts = [head + machine.tokens(1.5, seed) for seed, head in enumerate(heads)]
    replies = rig.serve(*(generation(prompt, 2 * machine.page + 4) for prompt in prompts))
    groups = [Counter(group[1:] for group in plan.shared_prefixes) for plan in rig.plans]
    assert Counter([(3, len(long)), (2, len(middling)), (2, len(short))]) in groups
    mistral.assert_greedy(replies)


def test_a_seed_gives_the_same_draws_alone_and_in_a_batch(machine, mistral, rig):
    """Rounding differs with the batch, so each token must win its draw given the margin."""
    prompt, count = machine.tokens(1.5, seed=4), 2 * machine.page

    def seeded(choice):
        return generation(prompt, count, Sampling(temperature=0.9, seed=7), choice=choice)

    filtered = generation(prompt, count, Sampling(top_k=4, top_p=0.9, min_p=0.1))
    (alone,) = rig.serve(seeded(0))
    neighbour, other_choice, batched = rig.serve(filtered, seeded(1), seeded(0))

    for reply in (alone, other_choice, batched):
        logits, margin = mistral.logits_and_margin(reply)
        logits[range(count), reply.tokens] += margin
        settings = torch.tensor([pack_settings(0.9, 0, 1, 0, 7, reply.submission.task.choice)])
        positions = torch.arange(count) + len(prompt)
        drawn = pytorch_kernels().sample(logits, settings.int().repeat(count, 1), positions.int())
        assert reply.tokens == drawn.tolist()
    assert other_choice.tokens != batched.tokens
    logits, margin = mistral.logits_and_margin(neighbour)
    assert (logits[range(count), neighbour.tokens] >= logits.topk(4).values[:, -1] - margin).all()


def test_penalties_bias_and_min_tokens_edit_only_their_own_logits(machine, mistral, rig):
    prompt, count = [5, 6, *machine.tokens(1, seed=5)], 3 * machine.page
    tempted = Sampling(temperature=0, logit_bias={5: 9, 6: 8, 7: 7})
    penalized = replace(
        tempted, repetition_penalty=1.5, presence_penalty=0.7, frequency_penalty=1.1
    )
    eager_to_stop = Sampling(temperature=0, logit_bias={9: 30})
    *replies, stopped = rig.serve(
        generation(prompt, count, penalized),
        generation(prompt, count),
        generation(prompt, count, tempted),
        generation(prompt, count, tempted, bad_words=[[5, 5], [6]]),
        generation(prompt, count, eager_to_stop, min_tokens=3, stop_ids=frozenset({9})),
    )
    mistral.assert_greedy(replies)
    assert (stopped.tokens[3:], stopped.ending.outcome) == ([9], Outcome.STOP)


def test_a_grammar_binds_its_own_request_alone(machine, mistral, rig):
    rig.engine.enable_grammars(VOCABULARY)
    prompt = machine.tokens(1.5, seed=10)
    held = generation(prompt, 9, Sampling(), grammar="start: /[0-9]{3}/", stop_ids=frozenset({EOS}))
    bound, free = rig.serve(held, generation(prompt, 2 * machine.page))
    assert re.fullmatch("[0-9]{3}", text_of(bound.tokens))
    mistral.assert_greedy([free])


def test_logprobs_of_a_prompt_in_chunks_and_of_its_reply(machine, mistral, rig):
    prompt = machine.tokens(STEP_PAGES + 2.5, seed=11)
    mistral.assert_scored(rig.serve(generation(prompt, 3, logprobs=2, prompt_logprobs=2)))


def test_a_decoder_embeds_beside_a_generation(machine, mistral, rig):
    texts = [embedding(machine.tokens(pages, seed=6)) for pages in (0, 2.5, STEP_PAGES + 3)]
    generated, *embedded = rig.serve(generation(machine.tokens(1, seed=6), machine.page), *texts)
    mistral.assert_greedy([generated])
    mistral.assert_embedded(embedded, lambda states: states[-1] / states[-1].norm())


def test_a_sliding_window_hides_older_tokens(machine, start, tmp_path):
    window = 5 * machine.page // 2
    mistral = save_checkpoint(
        machine, tmp_path, "mistral", sliding_window=window, **machine.decoder_sizes
    )
    submissions = [generation(machine.tokens(pages), 2 * machine.page) for pages in (1.5, 35)]
    mistral.assert_greedy(start(mistral).serve(*submissions))


def test_bert_embeds_texts_packed_without_padding(machine, start, tmp_path):
    bert = save_checkpoint(machine, tmp_path, "bert", **machine.encoder_sizes)
    rig = start(bert)
    texts = [embedding(machine.tokens(pages)) for pages in (0, 1.5, 4, 20.5, CONTEXT_PAGES)]
    replies = rig.serve(*texts) + rig.serve(embedding(machine.tokens(2.5)))
    bert.assert_embedded(replies, lambda states: states.mean(0))
    if machine.device == "cuda":
        short = [embedding(machine.tokens(0.1, seed)) for seed in range(30)]
        bert.assert_embedded(rig.serve(*short), lambda states: states.mean(0))
        assert rig.replay_count == len(rig.plans) > 0


@on_gpu_only
def test_every_step_of_a_full_batch_is_replayed_from_a_graph(machine, mistral, rig):
    submissions = [generation(machine.tokens(0.5, seed), 8 + seed) for seed in range(24)]
    mistral.assert_greedy(rig.serve(*submissions))
    assert max(len(plan.rows) for plan in rig.plans) == 20
    assert rig.replay_count == 2 * len(rig.plans)  # the model, then the sampler


@on_gpu_only
def test_the_default_pages_serve_too(machine, mistral, start):
    rig = start(mistral, block_size=None)
    mistral.assert_greedy(rig.serve(*mixed_batch(machine, seed=9)))


@on_gpu_only
def test_enforce_eager_replays_no_graph(machine, mistral, start):
    rig = start(mistral, enforce_eager=True)
    replies = rig.serve(*mixed_batch(machine, seed=7))
    assert rig.replay_count == 0
    mistral.assert_greedy(replies)


@on_gpu_only
def test_the_cache_takes_what_the_memory_share_leaves(machine, mistral, start):
    """The cache is counted in pages: it may fit in holes that earlier tests left reserved."""
    gc.collect()
    torch.cuda.empty_cache()
    share, total = torch.cuda.memory_reserved() + 3 * GIB, torch.cuda.mem_get_info()[1]
    rig = start(mistral, num_gpu_blocks_override=None, gpu_memory_utilization=share / total)
    replies = rig.serve(*mixed_batch(machine, seed=8))
    config = mistral.exact.config
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 2
    assert GIB < rig.engine.load.slab_count * machine.page * token_bytes < 3 * GIB
    assert torch.cuda.memory_reserved() <= share
    mistral.assert_greedy(replies)


@on_gpu_only
def test_a_memory_share_with_no_room_for_a_cache_stops_the_start(mistral, start):
    with pytest.raises(StartError, match="--gpu-memory-utilization allows"):
        start(mistral, num_gpu_blocks_override=None, gpu_memory_utilization=1e-4)


@on_gpu_only
def test_the_check_on_compiles_notices_one(machine):
    x, names = torch.ones(1, 7, device=machine.device), []
    with noting_compiles(names):
        triton_kernels().normalize(x, Norm(x[0], 1e-5), None)
    assert len(names) == 1


@on_gpu_only
def test_pages_go_to_the_host_and_come_back_beside_other_requests(machine, mistral, start):
    rig = start(mistral, kv_offloading_size=0.25)
    prompts = [machine.tokens(20.5, seed) for seed in range(2 + CACHE_PAGES // 10)]
    while not rig.engine._runner.copy_progress.host_slab_count:  # No page waits for the pinning.
        time.sleep(0.01)
    for prompt in prompts:
        rig.serve(generation(prompt, 1))

    replies = rig.serve(generation(machine.tokens(1), 30), generation(prompts[1], 6))

    mistral.assert_greedy(replies)
    assert replies[1].ending.cached_token_count == 20 * machine.page
    assert rig.engine.load.loaded_bytes > 0
