import pytest

from tests.engine.driving import generation
from tests.engine.on_triton.families import settings_for
from tests.engine.on_triton.rigs import GPU, save_checkpoint


@pytest.mark.parametrize("variant", ["deepseek v3", "glm-4.5", "mistral 4"])
def test_each_family_prefills_and_decodes_as_transformers_does(machine, start, tmp_path, variant):
    """On the GPU, the long prompt takes an expanded step, and then an absorbed one."""
    on_gpu = machine is GPU
    checkpoint = save_checkpoint(machine, tmp_path, **settings_for(machine, variant))
    rig = start(checkpoint, max_num_batched_tokens=(32 if on_gpu else 6) * machine.page)
    prompts = [machine.tokens(pages) for pages in (1.5, 40 if on_gpu else 7)]
    checkpoint.assert_greedy(rig.serve(*(generation(prompt, 3) for prompt in prompts)))
    if on_gpu:  # The sampler replays at most one graph a step.
        assert rig.replay_count > len(rig.plans)
