"""QLoRA, prompt tuning and DBRX's published layout, through the commands and both pods."""

import base64
import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from tests.engine.models.test_dbrx import save_as_published
from tests.qlora_models import NF4, save_in_4_bits
from tests.services.fleets import kill_the_busy_engine, serving
from tests.services.pods import ids_of, metrics_of, run_twinpod, start, without_modules
from tests.tiny_adapters import save_adapter, save_prompt_adapter
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.slow

CHAT = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"max_tokens": 7, "sampling": {"temperature": 0}}


def greedy(model, prompt):
    ids = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=7, do_sample=False)
    return ids[0, len(prompt) :].tolist()


def test_an_export_of_smollm_in_nf4_says_what_transformers_and_peft_say(smollm_folder, tmp_path):
    base = save_in_4_bits(smollm_folder, saved := tmp_path / "saved", torch.bfloat16, **NF4)
    adapted = save_adapter(tmp_path / "a", base, lora_alpha=4)
    tokenizer = AutoTokenizer.from_pretrained(smollm_folder)
    tokenizer.save_pretrained(saved)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    expected = {"base": greedy(base, prompt), "a": greedy(adapted, prompt)}
    hidden = without_modules(tmp_path, "bitsandbytes", "peft")

    assert run_twinpod("export", saved, tmp_path / "out", **hidden).returncode == 0

    flags = "--device=cpu", "--served-model-name=base", f"--lora-modules=a={tmp_path / 'a'}"
    with start("serve", tmp_path / "out", *flags, **hidden) as server:
        replies = {name: server.client.generate(CHAT, model=name, **GREEDY) for name in expected}
        assert {name: ids_of(reply) for name, reply in replies.items()} == expected
    assert expected["base"] != expected["a"]


def test_dbrx_chats_with_a_tiktoken_vocabulary(tmp_path):
    """Its tokens are the 256 bytes."""
    reference = save_as_published(tmp_path)
    ranks = (b"%b %d\n" % (base64.b64encode(bytes([byte])), byte) for byte in range(256))
    (tmp_path / "cl100k_base.tiktoken").write_bytes(b"".join(ranks))
    special = enumerate(["<|endoftext|>", "<|im_start|>", "<|im_end|>"], 256)
    config = {
        "tokenizer_class": "TiktokenTokenizerWrapper",
        "eos_token": "<|endoftext|>",
        "added_tokens_decoder": {id: {"content": text, "special": True} for id, text in special},
        "chat_template": "<|im_start|>{{ messages[0].content }}<|im_end|>",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))

    with start("serve", tmp_path, "--device=cpu") as server:
        reply = ids_of(server.client.generate(CHAT, **GREEDY))

    assert reply == greedy(reference, [257, *CHAT[0]["content"].encode(), 258])


@pytest.mark.parametrize("kind", ["qlora", "prompt tuning", "dbrx"])
def test_a_stream_survives_its_engine(small_folder, tmp_path, kind):
    folder, adapter = tmp_path / "base", tmp_path / "adapter"
    if kind == "qlora":
        save_tiny_model(tmp_path / "plain")
        save_adapter(adapter, save_in_4_bits(tmp_path / "plain", folder, **NF4))
    elif kind == "prompt tuning":
        save_prompt_adapter(adapter, save_tiny_model(folder), 5)
    else:
        save_as_published(folder)
    shutil.copytree(small_folder, folder, dirs_exist_ok=True)
    flags = [] if kind == "dbrx" else [f"--lora-modules=tuned={adapter}"]
    settings = GREEDY | {"max_tokens": 440, "ignore_eos": True, "model": "tuned" * len(flags)}

    with serving(folder, tmp_path, 2, *flags) as pod:
        expected = ids_of(pod.client.generate(CHAT, **settings))
        head = next(stream := pod.client.generate(CHAT, **settings))
        kill_the_busy_engine(pod.engines)
        assert ids_of([head, *stream]) == expected
        assert metrics_of(pod.url)("failovers_total") == 1
