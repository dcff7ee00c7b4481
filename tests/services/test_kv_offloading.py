"""The host tier, through both pods."""

import shutil

import pytest

from tests.engine.driving import random_tokens
from tests.pictures import noise, saved
from tests.services.pods import eventually, ids_of, metrics_of, start
from tests.tiny_adapters import save_adapter
from tests.tiny_models import MIXED_WINDOWS, save_tiny_model
from tests.tiny_vision_models import save_vision_model

CONTEXT = 192
SAMPLED = {"max_tokens": 12, "sampling": {"temperature": 1, "seed": 1}}
CASES = [{"n": 3, "ignore_eos": True}, {"format": {"regex": "[a-z]{12}"}}, {"model": "a"}]


def with_windows(folder, tokenizer):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer / name, folder)
    save_adapter(folder / "a", save_tiny_model(folder, **MIXED_WINDOWS))
    return random_tokens(83)


def with_an_image_and_a_recurrent_state(folder, _):
    model = save_vision_model(folder, "qwen3_5").model
    save_adapter(folder / "a", model, r".*language_model.*down_proj")
    content = [{"image": {"data": saved(noise(64, 96))}}, {"text": "What is in it? " * 6}]
    return [{"role": "user", "content": content}]


@pytest.mark.slow
@pytest.mark.parametrize("save", [with_windows, with_an_image_and_a_recurrent_state])
def test_a_prompt_that_comes_back_from_the_host_gets_the_same_reply(smollm_folder, tmp_path, save):
    prompt = save(tmp_path, smollm_folder)
    flags = ["--device=cpu", "--kv-offloading-size=0.1", f"--lora-modules=a={tmp_path / 'a'}"]
    flags += ["--num-gpu-blocks-override=24", f"--max-model-len={CONTEXT}", "--workers=1"]
    with start("serve", tmp_path, *flags) as server:
        server.wait_for_output("The host tier holds")

        def generate(prompt, **fields):
            parts = list(server.client.generate(prompt, **SAMPLED | fields))
            return [ids_of(parts, index) for index in range(3)], parts[-1].usage

        def loaded_bytes():
            return metrics_of(server.url)("engine_host_loaded_bytes_total")

        for number, fields in enumerate(CASES):
            expected, _ = generate(prompt, cache_salt=str(number), **fields)
            for seed in range(16):
                generate(random_tokens(CONTEXT - 12, seed), cache_salt=str(number), ignore_eos=True)
            before = loaded_bytes()

            replies, usage = generate(prompt, cache_salt=str(number), **fields)

            assert replies == expected
            assert usage.cached_token_count >= usage.prompt_token_count - 16 > 0
            eventually(lambda before=before: loaded_bytes() > before)
