"""`twinpod serve` on a GPU, against transformers. It downloads nothing."""

import shutil

import httpx2
import pytest
import torch
from transformers import PreTrainedTokenizerFast

from tests.services.pods import DEADLINE_SECONDS, ids_of, start, start_split
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.gpu

SIZES = {"vocab_size": 256, "hidden_size": 512, "intermediate_size": 1024, "head_dim": 128}
CHAT = [{"role": "user", "content": "What is the capital of France? " * 5}]
REPLY_LENGTH = 16
LENGTH = {"max_tokens": REPLY_LENGTH, "ignore_eos": True}
# In float32 the replies are equal. The cache is small, as this process may hold memory too.
FLAGS = ["--device=cuda", "--dtype=float32", "--num-gpu-blocks-override=64"]
FLAGS += ["--max-num-seqs=4", "--max-num-batched-tokens=64"]


@pytest.fixture
def expected(small_folder, tmp_path):
    """transformers' reply, from a model that it leaves in `tmp_path`."""
    model = save_tiny_model(shutil.copytree(small_folder, tmp_path, dirs_exist_ok=True), **SIZES)
    model.generation_config.eos_token_id = None
    tokenizer = PreTrainedTokenizerFast.from_pretrained(small_folder)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=REPLY_LENGTH, do_sample=False)
    return ids[0, len(prompt) :].tolist()


def reply_of(pod):
    return ids_of(
        pod.client.generate(CHAT, sampling={"temperature": 0}, timeout=DEADLINE_SECONDS, **LENGTH)
    )


def test_both_pods_give_the_reply_of_transformers_over_grpc_and_http(expected, tmp_path):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    with start("serve", tmp_path, *FLAGS) as server:
        assert reply_of(server) == expected

        body = {"messages": CHAT, "temperature": 0, **LENGTH}
        reply = httpx2.post(
            f"{server.url}/v1/chat/completions", json=body, timeout=DEADLINE_SECONDS
        )
        [choice] = reply.raise_for_status().json()["choices"]
        assert choice["message"]["content"] == tokenizer.decode(expected)
        assert "Traceback" not in server.output


def test_pages_move_from_one_engines_gpu_memory_to_anothers(expected, tmp_path):
    pytest.importorskip("nixl")
    with start_split(tmp_path, *FLAGS, "--max-local-prefill-tokens=32") as (pod, decode_metric):
        assert reply_of(pod) == expected
        assert decode_metric("transfer_bytes_total") > 0
        assert decode_metric("transfer_failures_total") == 0
