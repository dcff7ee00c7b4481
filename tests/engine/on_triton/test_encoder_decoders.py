"""Encoder-decoders and Voxtral on the Triton kernels, against transformers."""

import copy
from types import SimpleNamespace

import pytest
import torch

from tests.engine.hearing import (
    SOUNDS,
    expected_logprobs,
    intake_for,
    sequence_to_sequence,
    spoken,
)
from tests.engine.on_triton.rigs import CONTEXT_PAGES, FLOAT32_ERROR, INTERPRETER
from tests.tiny_encoder_decoders import save_encoder_decoder, save_voxtral
from twinpod_engine.api.submission import Sampling, Timestamps


def sizes_for(machine, family):
    """On a GPU, heads have the published size, and Whisper's clips the published length."""
    if machine is INTERPRETER:
        heads = {"encoder_attention_heads": 1, "decoder_attention_heads": 1, "decoder_layers": 1}
        return {"num_heads": 2, "num_layers": 1} if "t5" in family else heads
    if "t5" in family:
        return {"d_model": 256, "d_kv": 64, "d_ff": 512}
    stacks = {"d_model": 256, "encoder_attention_heads": 4, "decoder_attention_heads": 4}
    stacks |= {"encoder_ffn_dim": 512, "decoder_ffn_dim": 512}
    if family == "whisper":
        return stacks | {"max_source_positions": 1500, "max_target_positions": 1024}
    return stacks | {"max_position_embeddings": 1024}


def assert_as_near_as_rounding_allows(machine, exact, replies):
    rounded = copy.deepcopy(exact).to(machine.device, getattr(torch, machine.dtype))
    ours = torch.tensor([entry.own for reply in replies for entry in reply.logprobs])
    expected, theirs = (
        torch.cat([expected_logprobs(model, reply) for reply in replies])
        for model in (exact, rounded)
    )
    assert (ours - expected).abs().max() <= 2 * max((theirs - expected).abs().max(), FLOAT32_ERROR)


@pytest.mark.parametrize("family", ["t5", "flan-t5", "bart", "whisper"])
def test_an_encoder_decoder(machine, start, tmp_path, family):
    if machine is INTERPRETER and family == "t5":
        pytest.skip("Flan-T5 stands for it")
    # The vocabulary is odd, as Whisper's and BART's are.
    model = save_encoder_decoder(tmp_path, family, vocab_size=321, **sizes_for(machine, family))
    page, config, length = machine.page, model.config, 3 if machine is INTERPRETER else 12
    rig = start(
        SimpleNamespace(folder=tmp_path),
        intake=intake_for(config),
        max_model_len=CONTEXT_PAGES * page,
        num_gpu_blocks_override=400,
    )
    bans = {"suppressed_ids": [5], "timestamps": Timestamps(300, 4)}
    bans["sampling"] = Sampling(temperature=0, no_repeat_ngram_size=2)
    replies = rig.serve(
        sequence_to_sequence(config, 1, length),
        sequence_to_sequence(config, 17 * page + 1, length, start=9 * page + 1),
        sequence_to_sequence(config, 17 * page + 1, length, start=2, **bans),
        pixels=SOUNDS,
    )
    assert sum(len(plan.encoder_plan.rows) for plan in rig.plans if plan.encoder_plan) == 2
    assert 300 <= replies[2].tokens[0] <= 304
    if machine is not INTERPRETER:  # Every pass of either stack replays a graph.
        assert rig.replay_count >= sum(1 + bool(plan.encoder_plan) for plan in rig.plans)
    assert_as_near_as_rounding_allows(machine, model, replies)


def test_voxtral(machine, start, tmp_path):
    if machine is INTERPRETER:
        pytest.skip("its tower uses no Triton kernel, and its decoder is Llama")
    positions = {"max_position_embeddings": CONTEXT_PAGES * machine.page}
    model = save_voxtral(tmp_path, **machine.decoder_sizes | positions)
    rig = start(SimpleNamespace(folder=tmp_path), intake=intake_for(model.config))
    replies = rig.serve(spoken(1, max_tokens=12), spoken(9, 2, max_tokens=12), pixels=SOUNDS)
    assert rig.replay_count >= 2 * 10  # Steps that only decode replay the model and the sampler.
    assert_as_near_as_rounding_allows(machine, model, replies)
