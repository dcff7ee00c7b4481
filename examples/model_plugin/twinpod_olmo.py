"""OLMo: Llama with a LayerNorm that learns nothing, and a bound on queries, keys and values."""

from torch import Tensor, nn

from twinpod_engine.layers.norm import RMSNorm
from twinpod_engine.layers.setup import ModelSetup
from twinpod_engine.models.llama import LlamaForCausalLM
from twinpod_engine.models.registry import register_model
from twinpod_kernels.norm import Norm


class PlainNorm(RMSNorm):
    def __init__(self, setup: ModelSetup) -> None:
        super().__init__(setup, setup.config.hidden_size, epsilon=1e-5)
        ones = self.weight.data.fill_(1)
        del self.weight  # It is no parameter, so the checkpoint need not have it.
        self.operands = Norm(ones, 1e-5, bias=ones * 0)


class Clip(nn.Module):
    def __init__(self, bound: float) -> None:
        super().__init__()
        self.bound = bound

    def forward(self, qkv: Tensor) -> Tensor:
        return qkv.clamp_(-self.bound, self.bound)


class OlmoForCausalLM(LlamaForCausalLM):
    def build_norm(self) -> RMSNorm:
        return PlainNorm(self.setup)

    def build_before_rope(self) -> nn.Module | None:
        bound = self.setup.config.clip_qkv
        return Clip(bound) if bound else None


if __name__ == "twinpod_plugin":  # It is run as --plugin FILE. Once installed, it needs no call.
    register_model("OlmoForCausalLM", OlmoForCausalLM)
