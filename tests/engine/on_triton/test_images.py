import copy
from dataclasses import replace

import pytest
import torch

from tests.engine.on_triton.rigs import FLOAT32_ERROR, INTERPRETER
from tests.engine.seeing import Prompter
from tests.pictures import noise
from tests.tiny_vision_models import FAMILIES, QWENS, save_vision_model


def save_in_sizes_of(machine, folder, family):
    sizes = machine.decoder_sizes | {"max_position_embeddings": 64 * machine.page}
    if family.startswith("gemma"):  # Releases of transformers differ on images past the window.
        sizes["sliding_window"] = 80
    if family == "gemma4":  # In bfloat16 a near tie could change a token's experts.
        sizes["top_k_experts"] = 4
    if family.endswith("moe"):
        sizes["num_experts_per_tok"] = 4
    if family.startswith("qwen3_5"):  # the published sizes of heads
        sizes |= {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    return save_vision_model(folder, family, **sizes)


def assert_as_near_as_rounding_allows(machine, start, exact, *pieces):
    dtype = getattr(torch, machine.dtype)
    rounded = replace(exact, model=copy.deepcopy(exact.model).to(machine.device, dtype))
    prompter = Prompter(exact)
    rig = start(exact, intake=prompter.intake, max_num_batched_tokens=max(8 * machine.page, 20))
    [reply] = rig.serve(
        prompter.submission(*pieces, max_tokens=4, prompt_logprobs=5), pixels=prompter.pixels
    )

    theirs = float((prompter.expected(reply, rounded) - prompter.expected(reply)).abs().max())
    assert prompter.error(reply) <= 2 * max(theirs, FLOAT32_ERROR)
    if machine.device == "cuda":  # Three steps decode, and replay the model and the sampler.
        assert rig.replay_count >= 2 * 3


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_with_images_is_as_near_to_transformers_as_rounding_allows(
    machine, start, tmp_path, family
):
    if machine is INTERPRETER and family not in ("pixtral", "qwen3_vl", "gemma3"):
        pytest.skip("the towers use no Triton kernel, and these stand for the other decoders")
    exact = save_in_sizes_of(machine, tmp_path, family)
    pieces = "a", noise(100, 45), "b", noise(40, 70), "c"
    assert_as_near_as_rounding_allows(machine, start, exact, *pieces)


@pytest.mark.parametrize("family", QWENS)
def test_a_prompt_with_a_video_is_as_near_too(machine, start, tmp_path, family):
    if machine is INTERPRETER:
        pytest.skip("a video takes the Triton kernels that an image does")
    videos = pytest.importorskip("tests.videos", reason="needs PyAV")
    exact = videos.with_videos(save_in_sizes_of(machine, tmp_path, family), family)
    cell = 2 * exact.model.config.vision_config.patch_size  # Whole cells are not resized.
    video = videos.clip(3 * cell, cell, frames=22)
    assert_as_near_as_rounding_allows(machine, start, exact, "a", video, "b", noise(40, 70), "c")
