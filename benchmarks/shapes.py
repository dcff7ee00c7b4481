"""The models that are timed. Their weights are random, so each is only a configuration."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenizers import BertWordPieceTokenizer

from benchmarks.whisper_files import END_ID, START_ID, write_whisper_files

VOCABULARY_SIZE = 131072
# Texts to embed are made of these. Each is one token for the encoder.
WORDS = ("apple", "bridge", "cloud", "doctor", "forest", "house", "music", "paper", "silver")
ENCODER = "bert-base"
_MEL_BINS = 128


def _mistral(layers: int, width: int, heads: int, inner: int) -> dict[str, object]:
    return {
        "architectures": ["MistralForCausalLM"],
        "model_type": "mistral",
        "torch_dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": VOCABULARY_SIZE,
        "max_position_embeddings": 32768,
        "sliding_window": None,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
    }


def _whisper(layers: int, width: int) -> dict[str, object]:
    sizes = {"layers": layers, "attention_heads": width // 64, "ffn_dim": 4 * width}
    return {
        "architectures": ["WhisperForConditionalGeneration"],
        "model_type": "whisper",
        "is_encoder_decoder": True,
        "torch_dtype": "float16",
        "d_model": width,
        **{f"{stack}_{name}": sizes[name] for stack in ("encoder", "decoder") for name in sizes},
        "vocab_size": 51866,
        "num_mel_bins": _MEL_BINS,
        "max_source_positions": 1500,
        "max_target_positions": 448,
        "decoder_start_token_id": START_ID,
        **{f"{name}_token_id": END_ID for name in ("bos", "eos", "pad")},
    }


_EXPERTS = {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}

_QWEN3 = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "rms_norm_eps": 1e-6}
_QWEN3_EXPERTS = _QWEN3 | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}

_GEMMA4_EXPERTS: dict[str, object] = {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 30,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 5,
    "sliding_window": 1024,
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "num_global_key_value_heads": 2,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "enable_moe_block": True,
    "moe_intermediate_size": 704,
    "num_experts": 128,
    "top_k_experts": 8,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "vocab_size": VOCABULARY_SIZE,
    "max_position_embeddings": 32768,
}
# Its sizes are transformers' defaults, the vocabulary of 248,320 among them.
_QWEN3_5 = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "torch_dtype": "bfloat16",
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}

SHAPES: dict[str, dict[str, object]] = {
    "8b": _mistral(layers=32, width=4096, heads=32, inner=14336),
    "0.7b": _mistral(layers=28, width=1024, heads=16, inner=3072),
    "moe": _mistral(layers=16, width=4096, heads=32, inner=14336) | _EXPERTS,
    # Qwen3's bodies, under tekken's vocabulary as the others are.
    "qwen3-8b": _mistral(layers=36, width=4096, heads=32, inner=12288) | _QWEN3,
    "qwen3-30b-a3b": _mistral(layers=48, width=2048, heads=32, inner=6144) | _QWEN3_EXPERTS,
    "gemma4-26b-a4b": _GEMMA4_EXPERTS,
    "qwen3.5-9b": _QWEN3_5,
    "whisper-large": _whisper(layers=32, width=1280),  # large-v3
    "tiny-whisper": _whisper(layers=1, width=64),  # for a CPU
    ENCODER: {"architectures": ["BertModel"], "model_type": "bert", "torch_dtype": "float16"},
    # Its other sizes are transformers' defaults.
    "glm-4.7-flash": {
        "architectures": ["Glm4MoeLiteForCausalLM"],
        "model_type": "glm4_moe_lite",
        "first_k_dense_replace": 1,
        "topk_method": "noaux_tc",
        "torch_dtype": "bfloat16",
        "vocab_size": VOCABULARY_SIZE,
        "max_position_embeddings": 32768,
    },
}
SHAPES["gpt-oss-20b"] = _mistral(layers=24, width=2880, heads=64, inner=2880) | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "max_position_embeddings": 131072,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
    },
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            *("model.layers.*.self_attn", "model.layers.*.mlp.router"),
            *("model.embed_tokens", "lm_head"),
        ],
    },
}
# Pixtral 12B's tower, in front of 8b.
SHAPES["8b-vision"] = {
    "architectures": ["LlavaForConditionalGeneration"],
    "model_type": "llava",
    "torch_dtype": "bfloat16",
    "text_config": SHAPES["8b"],
    "vision_config": {"model_type": "pixtral", "hidden_act": "silu"},
    "vision_feature_layer": -1,
    "vision_feature_select_strategy": "full",
}
# The same family, small enough for a CPU to answer thousands of calls.
_TINY = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "head_dim": 32}
SHAPES["tiny-vision"] = SHAPES["8b-vision"] | {
    "torch_dtype": "float32",
    "text_config": SHAPES["8b"]
    | _TINY
    | {"num_hidden_layers": 1, "num_key_value_heads": 1, "torch_dtype": "float32"},
    "vision_config": {"model_type": "pixtral", "num_hidden_layers": 1, **_TINY},
}


def is_whisper(shape: str) -> bool:
    return SHAPES[shape]["model_type"] == "whisper"


@contextmanager
def model_folder(shape: str) -> Iterator[Path]:
    """A folder with the shape's config.json and a tokenizer, and no weights."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(SHAPES[shape]))
        if shape == ENCODER:
            tokens = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS
            tokenizer = BertWordPieceTokenizer({token: id for id, token in enumerate(tokens)})
            tokenizer.save(str(folder / "tokenizer.json"))
        elif is_whisper(shape):
            write_whisper_files(folder, _MEL_BINS)
        else:
            tekken = files("mistral_common") / "data" / "tekken_240911.json"
            shutil.copy(str(tekken), folder / "tekken.json")
        yield folder
