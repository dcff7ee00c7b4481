"""llama.cpp's files for the Llama family. The gguf library dequantizes one tensor at a time."""

import re
from pathlib import Path
from typing import Any

import gguf
import torch

from twinpod_engine.errors import StartError, first_sentence
from twinpod_engine.loading.mistral import halves_from_pairs
from twinpod_engine.loading.shards import Tensors

_RENAMES = {
    r"^token_embd": "embed_tokens",
    r"^output_norm": "norm",
    r"^output": "lm_head",
    r"^blk": "layers",
    r"attn_norm": "input_layernorm",
    r"attn_output": "self_attn.o_proj",
    r"attn_([qkv])\b": r"self_attn.\1_proj",
    r"ffn_norm": "post_attention_layernorm",
    r"ffn_gate_inp": "block_sparse_moe.gate",
    r"ffn_(gate|up|down)\b": r"mlp.\1_proj",
}
_EXPERTS = {"ffn_gate_exps": "w1", "ffn_down_exps": "w2", "ffn_up_exps": "w3"}
_ROPE_DIVISORS = "rope_freqs.weight"  # how Llama 3.1's scaling is saved


def read_gguf(path: Path) -> tuple[dict[str, Any], Tensors]:
    try:
        file = gguf.GGUFReader(path)
    except (OSError, ValueError, IndexError) as error:
        raise StartError(f"{path} is cut off, or is not GGUF: {first_sentence(error)}") from error
    fields = {n: field.contents() for n, field in file.fields.items() if "tokenizer." not in n}
    if (family := fields.get("general.architecture")) != "llama":
        raise StartError(f"{path} is of the family {family}; only llama is read from GGUF")
    if fields.get("split.count", 1) > 1:
        raise StartError(f"{path} is one of several; join them with llama-gguf-split --merge")
    try:
        llama = {name.removeprefix("llama."): value for name, value in fields.items()}
        settings = _settings(llama, {tensor.name: tensor for tensor in file.tensors})
    except KeyError as error:
        raise StartError(f"{path} lacks {error.args[0]}") from None
    return settings, _tensors(file, settings["head_dim"])


def _settings(llama: dict[str, Any], tensors: dict[str, gguf.ReaderTensor]) -> dict[str, Any]:
    heads = llama["attention.head_count"]
    rope = {"rope_type": "default", "rope_theta": llama.get("rope.freq_base", 10_000.0)}
    if (kind := llama.get("rope.scaling.type", "none")) != "none":
        rope |= {"rope_type": kind, "factor": llama["rope.scaling.factor"]}
        if length := llama.get("rope.scaling.original_context_length"):
            rope["original_max_position_embeddings"] = length
    settings = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": int(tensors["token_embd.weight"].shape[-1]),
        "hidden_size": llama["embedding_length"],
        "intermediate_size": llama["feed_forward_length"],
        "num_hidden_layers": llama["block_count"],
        "num_attention_heads": heads,
        "num_key_value_heads": llama.get("attention.head_count_kv", heads),
        "head_dim": llama.get("attention.key_length") or llama["embedding_length"] // heads,
        "rms_norm_eps": llama["attention.layer_norm_rms_epsilon"],
        "max_position_embeddings": llama["context_length"],
        "tie_word_embeddings": "output.weight" not in tensors,
        "rope_parameters": rope,
    }
    if _ROPE_DIVISORS in tensors:
        settings["rope_divisors"] = tensors[_ROPE_DIVISORS].data.tolist()
    if count := llama.get("expert_count"):
        settings |= {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral"}
        settings |= {"num_local_experts": count, "num_experts_per_tok": llama["expert_used_count"]}
    return settings


def _tensors(file: gguf.GGUFReader, head_size: int) -> Tensors:
    for stored in file.tensors:
        if (name := stored.name) == _ROPE_DIVISORS:
            continue
        try:
            tensor = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
        except NotImplementedError:
            raise StartError(
                f"{name} is {stored.tensor_type.name}, which gguf cannot read"
            ) from None
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        *layer, kind, suffix = name.split(".")
        if kind in _EXPERTS:
            for index, matrix in enumerate(tensor):
                expert = f"block_sparse_moe.experts.{index}.{_EXPERTS[kind]}"
                yield ".".join([*layer, expert, suffix]), matrix
        else:
            turns = kind in ("q_proj", "k_proj")
            yield name, halves_from_pairs(tensor, head_size) if turns else tensor
