import copy
from dataclasses import replace

import pytest

from tests.engine.driving import embedding, generation
from tests.engine.on_triton.families import settings_for
from tests.engine.on_triton.rigs import INTERPRETER, save_checkpoint
from tests.tiny_adapters import save_adapter
from tests.tiny_models import DEEPSEEK_FAMILY, HYBRIDS, OTHER_DECODERS

# Between them these reach every kernel and every unfused path.
IN_THE_INTERPRETER = ["ministral 3", "qwen3 moe, partly dense", "stablelm 12b", "falcon rw"]
IN_THE_INTERPRETER += ["gemma 4 moe", "gemma 4 e2b", "gemma 3", "dbrx"]


@pytest.mark.parametrize(
    "variant", [v for v in OTHER_DECODERS if v not in DEEPSEEK_FAMILY | HYBRIDS]
)
def test_each_decoder_prefills_and_decodes_as_transformers_does(machine, start, tmp_path, variant):
    if machine is INTERPRETER and variant not in IN_THE_INTERPRETER:
        pytest.skip("the others stand for it")
    checkpoint = save_checkpoint(machine, tmp_path, **settings_for(machine, variant))
    submissions = [generation(machine.tokens(pages), 3) for pages in (1.5, 9)]
    checkpoint.assert_greedy(start(checkpoint).serve(*submissions))


@pytest.mark.parametrize("family", ["xlm-roberta", "mpnet", "modernbert"])
def test_each_encoder_embeds(machine, start, tmp_path, family):
    encoder = save_checkpoint(machine, tmp_path, family, **machine.encoder_sizes)
    replies = start(encoder).serve(embedding(machine.tokens(4)), embedding(machine.tokens(0.5)))
    encoder.assert_embedded(replies, lambda states: states.mean(0))


@pytest.mark.slow
def test_three_adapters_and_the_base_share_a_batch(machine, start, tmp_path):
    base = save_checkpoint(machine, tmp_path, "mistral", **machine.decoder_sizes)
    settings = {"a": {"r": 16}, "b": {"r": 3, "targets": ["v_proj"]}, "c": {"targets": ["up_proj"]}}
    checkpoints = {"": base}
    for name, each in settings.items():
        exact = save_adapter(tmp_path / name, base.exact, **each)
        rounded = type(exact).from_pretrained(copy.deepcopy(base.rounded), tmp_path / name)
        checkpoints[name] = replace(base, exact=exact, rounded=rounded.to(base.rounded.dtype))
    modules = [f"{name}={tmp_path / name}" for name in settings]
    rig = start(base, lora_modules=modules, max_loras=3, max_lora_rank=16)

    digests = [rig.engine.adapters.get(name, "") for name in checkpoints]
    replies = rig.serve(*(generation(machine.tokens(2), 3, adapter=each) for each in digests))
    for checkpoint, reply in zip(checkpoints.values(), replies, strict=True):
        checkpoint.assert_greedy([reply])
    if machine.device == "cuda":
        assert rig.replay_count == 2 * len(rig.plans)
