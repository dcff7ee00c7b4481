"""Llama and Mistral, which differ only in settings."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from twinpod_engine.layers.attention import CausalAttention
from twinpod_engine.layers.feed_forward import GatedFeedForward
from twinpod_engine.layers.linear import EmbeddingTable, Linear
from twinpod_engine.layers.norm import RMSNorm
from twinpod_engine.layers.rope import rope_table
from twinpod_engine.layers.setup import ModelSetup
from twinpod_engine.models.model import CheckpointLayout, GenerativeModel, Model, require
from twinpod_kernels.attention_work import HeadShape
from twinpod_kernels.batch import Batch
from twinpod_kernels.epilogue import Residual

LAYOUT = CheckpointLayout(
    sources={
        "embedding": ["embed_tokens"],
        "blocks.{0}.attention_norm": ["layers.{0}.input_layernorm"],
        "blocks.{0}.attention.qkv": [f"layers.{{0}}.self_attn.{part}_proj" for part in "qkv"],
        "blocks.{0}.attention_out": ["layers.{0}.self_attn.o_proj"],
        "blocks.{0}.feed_forward_norm": ["layers.{0}.post_attention_layernorm"],
        "blocks.{0}.feed_forward.gate_up": ["layers.{0}.mlp.gate_proj", "layers.{0}.mlp.up_proj"],
        "blocks.{0}.feed_forward.down": ["layers.{0}.mlp.down_proj"],
        "norm": ["norm"],
        "head": ["lm_head"],
    },
    renames={r"^model\.": ""},
    ignored=["*.rotary_emb.inv_freq"],
)


class Block(nn.Module):
    def __init__(
        self, setup: ModelSetup, index: int, shape: HeadShape, rope: Tensor, feed_forward: nn.Module
    ) -> None:
        super().__init__()
        config, width = setup.config, setup.config.hidden_size
        kinds = getattr(config, "layer_types", None)
        sees_all = kinds and kinds[index] == "full_attention"
        window = None if sees_all else getattr(config, "sliding_window", None)
        bias = getattr(config, "attention_bias", False)
        always_biased = config.model_type.startswith("qwen2")  # in q, k and v alone
        self.attention_norm = RMSNorm(setup, width, config.rms_norm_eps)
        self.attention = CausalAttention(setup, shape, rope, window, bias or always_biased)
        self.attention_out = Linear(setup, shape.heads * shape.head_size, width, bias=bias)
        self.feed_forward_norm = RMSNorm(setup, width, config.rms_norm_eps)
        self.feed_forward = feed_forward

    def forward(self, stream: Tensor, batch: Batch, cache: Tensor, keep: Tensor | None) -> Tensor:
        attended = self.attention(stream, self.attention_norm, batch, cache)
        if keep is not None:
            stream, attended = stream.index_select(0, keep), attended.index_select(0, keep)
        self.attention_out(attended, then=Residual(stream))
        self.feed_forward(stream, self.feed_forward_norm)
        return stream


class LlamaModel(Model):
    """The body alone, as embedding models ship it."""

    layout = LAYOUT

    def __init__(self, setup: ModelSetup) -> None:
        super().__init__(setup)
        require(setup.config, "hidden_act", "silu")
        config, heads = setup.config, setup.config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        shape = HeadShape(heads, config.num_key_value_heads, head_size, setup.dtype.itemsize)
        self.rope = rope = rope_table(setup, head_size)
        self.head_shape = shape
        self.embedding = EmbeddingTable(setup, config.hidden_size, config.vocab_size)
        self.blocks = nn.ModuleList(
            Block(setup, index, shape, rope, self.feed_forward())
            for index in range(config.num_hidden_layers)
        )
        self.norm = RMSNorm(setup, config.hidden_size, config.rms_norm_eps)

    def feed_forward(self) -> nn.Module:
        config = self.setup.config
        bias = getattr(config, "mlp_bias", False)
        return GatedFeedForward(self.setup, config.hidden_size, config.intermediate_size, bias)

    def embed(self, ids: Tensor) -> Tensor:
        return self.embedding.look_up(ids)

    def forward(self, embeddings: Tensor, batch: Batch, caches: Sequence[Tensor]) -> Tensor:
        stream = embeddings
        for block, cache in zip(self.blocks, caches, strict=True):
            # Once the last block has cached its keys, only the outputs' states matter.
            stream = block(stream, batch, cache, batch.outputs if cache is caches[-1] else None)
        return self.norm.forward(stream)


class LlamaForCausalLM(LlamaModel, GenerativeModel):
    def __init__(self, setup: ModelSetup) -> None:
        super().__init__(setup)
        config = setup.config
        self.head: Linear = self.embedding
        if config.tie_word_embeddings:
            self.layout = replace(self.layout, ignored=[*self.layout.ignored, "lm_head.weight"])
        else:
            self.head = Linear(setup, config.hidden_size, config.vocab_size)

    def logits(self, states: Tensor) -> Tensor:
        return self.head.forward(states)
