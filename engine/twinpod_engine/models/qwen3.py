"""Qwen3, which normalizes each query and key, and its mixture of experts."""

import torch.nn.functional as F
from torch import Tensor, nn

from twinpod_engine.layers.feed_forward import MixtureOfExperts, expert_sources
from twinpod_engine.layers.norm import RMSNorm
from twinpod_engine.layers.setup import ModelSetup
from twinpod_engine.models.llama import LAYOUT, LlamaForCausalLM, LlamaModel
from twinpod_kernels.attention_work import HeadShape


class HeadNorms(nn.Module):
    def __init__(self, setup: ModelSetup, shape: HeadShape) -> None:
        super().__init__()
        self.shape = shape
        self.queries = RMSNorm(setup, shape.head_size, setup.config.rms_norm_eps)
        self.keys = RMSNorm(setup, shape.head_size, setup.config.rms_norm_eps)

    def forward(self, qkv: Tensor) -> Tensor:
        counts = self.shape.heads, self.shape.kv_heads, self.shape.kv_heads
        queries, keys, _ = qkv.view(len(qkv), -1, self.shape.head_size).split_with_sizes(counts, 1)
        for heads, norm in ((queries, self.queries.operands), (keys, self.keys.operands)):
            heads.copy_(F.rms_norm(heads, norm.weight.shape, norm.weight, norm.epsilon))
        return qkv


class Qwen3Model(LlamaModel):
    layout = LAYOUT.extended(
        {
            "blocks.{0}.attention.before_rope.queries": ["layers.{0}.self_attn.q_norm"],
            "blocks.{0}.attention.before_rope.keys": ["layers.{0}.self_attn.k_norm"],
        }
    )

    def build_before_rope(self) -> nn.Module:
        return HeadNorms(self.setup, self.head_shape)


class Qwen3ForCausalLM(Qwen3Model, LlamaForCausalLM):
    pass


class Qwen3MoeForCausalLM(Qwen3ForCausalLM):
    def __init__(self, setup: ModelSetup) -> None:
        super().__init__(setup)
        names = "gate", "gate_proj", "up_proj", "down_proj"
        sources = expert_sources("layers.{0}.mlp", setup.config.num_experts, *names)
        self.layout = self.layout.extended(sources)

    def build_feed_forward(self, index: int) -> nn.Module:
        config = self.setup.config
        if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
            return super().build_feed_forward(index)
        sizes = config.moe_intermediate_size, config.num_experts, config.num_experts_per_tok
        return MixtureOfExperts(self.setup, *sizes, renormalizes=config.norm_topk_prob)
