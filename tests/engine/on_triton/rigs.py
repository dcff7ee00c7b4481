"""The whole engine on the Triton kernels, against transformers.

On a GPU it runs in bfloat16, with CUDA graphs. Elsewhere Triton's interpreter runs the same
scenarios in float32. Lengths are counted in pages, which are far shorter in the interpreter.
"""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from tests.engine.driving import random_tokens, serve, spy
from tests.engine.reference import final_states, reply_logits, shortfall
from tests.tiny_models import save_tiny_model
from twinpod_engine.api.options import EngineOptions
from twinpod_engine.api.submission import Sampling
from twinpod_engine.running.runner import Runner
from twinpod_engine.startup.start import start_engine
from twinpod_kernels.kernel_set import triton_kernels

GIB = 2**30
CONTEXT_PAGES, CACHE_PAGES, STEP_PAGES = 64, 80, 16
FLOAT32_ERROR = 1e-4
# With two tokens to choose from, some drafts are right and some are not.
NARROW = Sampling(temperature=0, logit_bias={5: 20, 6: 20})
# gpt-oss's published sizes. Some releases of transformers take this limit whatever the config says.
GPT_OSS_SIZES = {"head_dim": 64, "swiglu_limit": 7.0}


@dataclass(frozen=True)
class Machine:
    device: str
    dtype: str
    page: int
    decoder_sizes: dict
    encoder_sizes: dict

    def tokens(self, pages, seed=0):
        return random_tokens(max(int(pages * self.page), 1), seed)


GPU = Machine(
    "cuda",
    "bfloat16",
    page=16,
    decoder_sizes={
        "vocab_size": 5000,
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_attention_heads": 8,
        "head_dim": 128,
    },
    encoder_sizes={"hidden_size": 128, "intermediate_size": 128},
)
INTERPRETER = Machine(
    "cpu",
    "float32",
    page=2,
    decoder_sizes={"num_key_value_heads": 1, "intermediate_size": 32},
    encoder_sizes={"num_attention_heads": 1, "num_hidden_layers": 1},
)
on_gpu_only = pytest.mark.parametrize(
    "machine", [pytest.param(GPU, id="gpu", marks=pytest.mark.gpu)], indirect=True
)


@dataclass(frozen=True)
class Checkpoint:
    """A folder, and transformers' model of it in float32 and in the engine's dtype."""

    folder: Path
    exact: torch.nn.Module
    rounded: torch.nn.Module

    def logits_and_margin(self, reply):
        """Two logits can swap places if they are closer than twice the error of transformers."""
        exact, rounded = reply_logits(self.exact, reply), reply_logits(self.rounded, reply)
        error = float((rounded - exact)[exact.isfinite()].abs().max())
        return exact, 2 * max(error, FLOAT32_ERROR)

    def assert_greedy(self, replies):
        for reply in replies:
            logits, margin = self.logits_and_margin(reply)
            assert len(reply.tokens) == reply.submission.task.max_tokens
            assert shortfall(logits, reply.tokens) <= margin

    @torch.no_grad()
    def assert_scored(self, replies):
        """Each has two top logprobs for all its tokens. The margin is `logits_and_margin`'s."""
        for reply in replies:
            ids = [*reply.submission.prompt, *reply.tokens]
            ids = torch.tensor([ids], device=self.exact.device)
            exact, rounded = (
                model(ids).logits[0, :-1].float().log_softmax(1)
                for model in (self.exact, self.rounded)
            )
            expected = torch.cat((exact.gather(1, ids[0, 1:, None]), exact.topk(2).values), 1)
            ours = torch.tensor([[entry.own, *entry.top_logprobs] for entry in reply.logprobs])
            margin = 2 * max(float((rounded - exact).abs().max()), FLOAT32_ERROR)
            torch.testing.assert_close(ours, expected.cpu(), atol=margin, rtol=0)

    def assert_embedded(self, replies, pool):
        """No vector is more than twice as far from the exact one as the worst of transformers."""
        ours, theirs = [], []
        for reply in replies:
            prompt = reply.submission.prompt
            exact, rounded = (pool(final_states(m, prompt)) for m in (self.exact, self.rounded))
            ours.append((torch.tensor(reply.ending.embedding) - exact).norm() / exact.norm())
            theirs.append((rounded - exact).norm() / exact.norm())
        assert torch.stack(ours).max() <= 2 * max(*theirs, FLOAT32_ERROR)


class Rig:
    """An engine, with a record of what it did for the last submissions."""

    def __init__(self, machine, checkpoint, intake=None, **overrides):
        options = EngineOptions(
            device=machine.device,
            dtype=machine.dtype,
            block_size=machine.page,
            max_num_seqs=20,
            max_num_batched_tokens=STEP_PAGES * machine.page,
            num_gpu_blocks_override=CACHE_PAGES,
        )
        options = replace(options, **overrides)
        self.engine = start_engine(checkpoint.folder, options, triton_kernels(), intake)
        self.plans, self.replay_count, self.compiled = [], 0, []

    def serve(self, *submissions, pixels=None):
        with (
            spy(Runner, "launch") as launch,
            spy(torch.cuda.CUDAGraph, "replay") as replay,
            noting_compiles(self.compiled),
        ):
            replies = serve(self.engine, *submissions, pixels=pixels)
        self.plans = [call.args[1] for call in launch.call_args_list]
        self.replay_count = replay.call_count
        return replies


def noting_compiles(names):
    """The listener also hears of a kernel that is only loaded from Triton's cache on disk."""
    return patch.object(
        pytest.importorskip("triton").knobs.compilation,
        "listener",
        lambda src, **_: names.append(src.name),
    )


def save_checkpoint(machine, folder, architecture, **settings):
    dtype = getattr(torch, machine.dtype)
    positions = CONTEXT_PAGES * machine.page
    made = save_tiny_model(
        folder, architecture, dtype=dtype, max_position_embeddings=positions, **settings
    )
    if architecture == "xverse":
        exact = copy.deepcopy(made).to(machine.device, torch.float32)
        return Checkpoint(folder, exact, made.to(machine.device))
    exact, rounded = (
        type(made)
        .from_pretrained(folder, dtype=each, attn_implementation="eager")
        .to(machine.device)
        for each in (torch.float32, dtype)
    )
    return Checkpoint(folder, exact, rounded)
