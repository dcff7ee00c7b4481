import pytest

from tests.engine.driving import generation
from tests.engine.on_triton.families import settings_for
from tests.engine.on_triton.rigs import GPU, NARROW, save_checkpoint


@pytest.mark.parametrize("variant", ["qwen3.5 moe", "nemotron 3"])
def test_a_state_goes_through_chunks_drafts_and_a_snapshot(machine, start, tmp_path, variant):
    on_gpu = machine is GPU
    checkpoint = save_checkpoint(machine, tmp_path, **settings_for(machine, variant))
    page, budget = (16, 256) if on_gpu else (8, 16)
    rig = start(
        checkpoint,
        block_size=page,
        max_num_batched_tokens=budget,
        num_gpu_blocks_override=400,
        speculate="ngram",
        num_speculative_tokens=2,
        min_speculative_tokens=1,
    )
    short, long = [5, 6, 6, 5, 5, 6, 5, 5], machine.tokens(20 if on_gpu else 9)
    replies = rig.serve(generation(short, 30 if on_gpu else 5, NARROW), generation(long, 2))
    assert any(plan.draft_count for plan in rig.plans)
    assert rig.replay_count >= len(rig.plans) * on_gpu

    [turn] = rig.serve(generation([*long, *replies[1].tokens, 7], 2))
    assert turn.ending.cached_token_count == len(long) // page * page
    checkpoint.assert_greedy([*replies, turn])
