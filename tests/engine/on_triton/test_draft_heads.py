"""Draft heads on the Triton kernels, and on a GPU under graphs."""

import copy

import pytest

from tests.engine.driving import generation
from tests.engine.grammars.spelling import VOCABULARY, text_of
from tests.engine.on_triton.families import settings_for
from tests.engine.on_triton.rigs import NARROW, on_gpu_only, save_checkpoint
from tests.tiny_heads import FusingHead, add_mtp, add_tensors, recording_drafts, save_eagle3

ALWAYS = {"num_speculative_tokens": 2, "min_speculative_tokens": 2}


def test_eagle3_drafts_and_observes_under_the_graphs(machine, start, tmp_path):
    checkpoint = save_checkpoint(machine, tmp_path / "main", "mistral", **machine.decoder_sizes)
    save_eagle3(tmp_path, machine.decoder_sizes, 100, eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    rig, on_gpu = (
        start(checkpoint, speculate_model=str(tmp_path), **ALWAYS),
        machine.device == "cuda",
    )

    lengths = (40, 3, 17) if on_gpu else (7,)
    replies = rig.serve(*(generation(machine.tokens(n / 2), n, NARROW) for n in lengths))

    checkpoint.assert_greedy(replies)
    assert rig.engine.load.accepted_draft_count
    # The model, the observing, and the head for each draft. Biased logits are sampled eagerly.
    assert rig.replay_count == on_gpu * sum(2 + plan.draft_count for plan in rig.plans)


@on_gpu_only
@pytest.mark.parametrize("block_count", [1, 2])
def test_a_head_drafts_what_its_reference_would_also_after_a_hit(
    machine, start, tmp_path, block_count
):
    checkpoint = save_checkpoint(machine, tmp_path / "main", "mistral", **machine.decoder_sizes)
    sizes = machine.decoder_sizes | {"num_hidden_layers": block_count}
    head = FusingHead(tmp_path / "body", normalizes=False, **sizes)
    head.body.config.save_pretrained(tmp_path)
    add_tensors(tmp_path, head.body_tensors() | head.fc.state_dict(prefix="fc."))
    rig, prompt = start(checkpoint, speculate_model=str(tmp_path), **ALWAYS), machine.tokens(20)

    with recording_drafts() as proposals:
        rig.serve(generation(prompt, 9), generation([5], 9))
        [again] = rig.serve(generation([*prompt, 5], 9))

    assert again.ending.cached_token_count == len(prompt) - machine.page
    hits = [
        draft in logits.topk(3).indices
        for _, tokens, drafts in proposals
        for draft, logits in zip(
            drafts, head.cuda().draft_logits(checkpoint.exact, tokens, drafts), strict=True
        )
    ]
    assert sum(hits) >= 0.9 * len(hits) > 0  # Rounding moves close calls among 5,000 tokens.


@on_gpu_only
@pytest.mark.parametrize("variant", ["deepseek v3", "qwen3.5 moe"])
def test_mtp_drafts_under_the_graphs(machine, start, tmp_path, variant):
    settings = settings_for(machine, variant)
    checkpoint = save_checkpoint(machine, tmp_path, **settings, num_nextn_predict_layers=1)
    add_mtp(tmp_path, copy.deepcopy(checkpoint.exact).cpu(), settings)
    rig = start(checkpoint, speculate="mtp", num_gpu_blocks_override=400, **ALWAYS)

    replies = rig.serve(*(generation(machine.tokens(n / 2), n, NARROW) for n in (40, 3, 17)))

    checkpoint.assert_greedy(replies)
    assert 0 < rig.engine.load.accepted_draft_count < rig.engine.load.draft_count
    assert rig.replay_count == sum(2 + plan.draft_count for plan in rig.plans)


@on_gpu_only
def test_a_grammar_checks_drafts_while_they_are_verified(machine, start, tmp_path):
    checkpoint = save_checkpoint(machine, tmp_path / "main", "mistral", **machine.decoder_sizes)
    save_eagle3(tmp_path, machine.decoder_sizes, 100, eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    rig, text = start(checkpoint, speculate_model=str(tmp_path), **ALWAYS), "all this is forced"
    rig.engine.enable_grammars(VOCABULARY)

    [reply] = rig.serve(generation([5], len(text) + 9, grammar=f'start: "{text}" /[0-9]+/'))

    assert text_of(reply.tokens).removeprefix(text).isdigit()
    assert rig.engine.load.accepted_draft_count > len(text) / 2
