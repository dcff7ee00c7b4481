"""What an engine does to a request, for each family that has a cache or a kernel of its own."""

from dataclasses import replace
from unittest.mock import patch

import pytest

from tests.engine.driving import Reply, drain, generation, record
from tests.engine.on_triton.families import settings_for
from tests.engine.on_triton.rigs import NARROW, on_gpu_only, save_checkpoint
from tests.tiny_models import DEEPSEEK_FAMILY, HYBRIDS, OTHER_DECODERS
from twinpod_engine.api.submission import Caller
from twinpod_engine.scheduling.budget import StepBudget

pytestmark = on_gpu_only

ROWS = 8
DECODERS = [name for name in OTHER_DECODERS if name.startswith(("gemma", "gpt-oss", "phi"))]


@pytest.mark.parametrize("variant", [*DECODERS, *DEEPSEEK_FAMILY, *HYBRIDS])
def test_chunks_a_hit_drafts_and_preemption_keep_the_logits(machine, start, tmp_path, variant):
    checkpoint = save_checkpoint(machine, tmp_path, **settings_for(machine, variant))
    drafts = {"speculate": "ngram", "num_speculative_tokens": 2, "min_speculative_tokens": 1}
    rig = start(checkpoint, max_num_seqs=ROWS, num_gpu_blocks_override=400, **drafts)

    prompt = machine.tokens(2.5)
    for size in range(1, machine.page + 2):
        with chunks_of(size):
            replies = rig.serve(generation(prompt, 3, logprobs=2, prompt_logprobs=2))
        assert rig.plans[0].counts[0] == size
        assert rig.replay_count >= len(rig.plans)
        checkpoint.assert_scored(replies)

    [first] = rig.serve(generation([*machine.tokens(2, seed=1), 5, 6, 6, 5], 20, NARROW))
    assert any(plan.draft_count for plan in rig.plans)
    [turn] = rig.serve(generation([*first.submission.prompt, *first.tokens, 7], 3))
    assert turn.ending.cached_token_count >= 2 * machine.page
    checkpoint.assert_greedy([first, turn, *serve_with_an_urgent_call(machine, rig.engine)])


def chunks_of(size):
    def limited(budget, count, context, **settings):
        return allow(budget, min(count, size), context, **settings)

    allow = StepBudget.allow
    return patch.object(StepBudget, "allow", limited)


def serve_with_an_urgent_call(machine, engine):
    """It comes when all rows are taken."""
    *running, last = (generation(machine.tokens(1.7, seed), 24) for seed in range(2, ROWS + 3))
    urgent = replace(last, caller=Caller(priority=-1))
    replies = {each.id: Reply(each) for each in (*running, urgent)}
    for submission in running:
        engine.submit(submission)
    for _ in range(8):
        record(engine.step(), replies)
    engine.submit(urgent)
    drain(engine, replies)
    assert engine.load.preemption_count
    return replies.values()
