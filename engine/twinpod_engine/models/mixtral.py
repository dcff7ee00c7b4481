"""Mixtral: Mistral with a mixture of experts for each feed-forward layer."""

from dataclasses import replace

from torch import nn

from twinpod_engine.layers.feed_forward import MixtureOfExperts
from twinpod_engine.layers.setup import ModelSetup
from twinpod_engine.models.llama import LlamaForCausalLM

_MIXTURE = "layers.{0}.block_sparse_moe"


class MixtralForCausalLM(LlamaForCausalLM):
    def __init__(self, setup: ModelSetup) -> None:
        super().__init__(setup)
        experts = [f"{_MIXTURE}.experts.{index}" for index in range(setup.config.num_local_experts)]
        sources = {
            "blocks.{0}.feed_forward.router": [f"{_MIXTURE}.gate"],
            "blocks.{0}.feed_forward.gate_up": [f"{e}.{w}" for e in experts for w in ("w1", "w3")],
            "blocks.{0}.feed_forward.down": [f"{expert}.w2" for expert in experts],
        }
        self.layout = replace(self.layout, sources={**self.layout.sources, **sources})

    def feed_forward(self) -> nn.Module:
        config = self.setup.config
        return MixtureOfExperts(
            self.setup,
            config.hidden_size,
            config.intermediate_size,
            count=config.num_local_experts,
            per_token=config.num_experts_per_tok,
        )
