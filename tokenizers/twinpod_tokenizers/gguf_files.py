"""The tokenizer inside a GGUF file, as the files that a Hugging Face repository would have."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, processors

from twinpod_tokenizers.errors import BundleError, one_line
from twinpod_tokenizers.huggingface.byte_pairs import CL100K, TEKKEN, byte_pair_pipeline

# By llama.cpp's name for the way that text is cut.
_PATTERNS = {"gpt-2": None, "smollm": None, "llama-bpe": CL100K, "llama3": CL100K, "tekken": TEKKEN}
_ADDED = (gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED)


def read_gguf_tokenizer(path: Path) -> dict[str, bytes]:
    try:
        fields = {
            name.rpartition(".")[2]: field.contents()
            for name, field in gguf.GGUFReader(path).fields.items()
            if name.startswith("tokenizer.")
        }
    except (OSError, ValueError, IndexError) as error:
        raise BundleError(f"{path} is cut off, or is not GGUF: {one_line(error)}") from error
    try:
        return _files(fields)
    except KeyError as error:
        raise BundleError(f"the tokenizer in {path} lacks {error.args[0]}") from None


def _files(fields: Mapping[str, Any]) -> dict[str, bytes]:
    roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    config = {
        f"{role}_token": fields["tokens"][fields[f"{name}_token_id"]]
        for role, name in roles.items()
        if f"{name}_token_id" in fields
    }
    config["chat_template"] = fields.get("chat_template")
    if fields["model"] == "llama":
        vocabulary = {"tokenizer.model": _sentencepiece(fields)}
        config |= {"tokenizer_class": "LlamaTokenizer", "legacy": True}
        config["add_bos_token"] = fields.get("add_bos_token", True)
        config["add_prefix_space"] = fields.get("add_space_prefix", True)
    elif fields["model"] == "gpt2" and fields.get("pre", "gpt-2") in _PATTERNS:
        vocabulary = {"tokenizer.json": _byte_pairs(fields)}
    else:
        raise BundleError(
            f"GGUF's {fields['model']} tokenizer ({fields.get('pre')}) is not supported"
        )
    ends = [fields[name] for name in ("eot_token_id", "eom_token_id") if name in fields]
    settings = {"tokenizer_config.json": config, "generation_config.json": {"eos_token_id": ends}}
    return vocabulary | {name: json.dumps(each).encode() for name, each in settings.items()}


def _sentencepiece(fields: Mapping[str, Any]) -> bytes:
    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    model.trainer_spec.model_type = model.trainer_spec.BPE
    for piece, score, kind in zip(
        fields["tokens"], fields["scores"], fields["token_type"], strict=True
    ):
        model.pieces.add(piece=piece, score=score, type=kind)
    return bytes(model.SerializeToString())


def _byte_pairs(fields: Mapping[str, Any]) -> bytes:
    pieces, pattern = fields["tokens"], _PATTERNS[fields.get("pre", "gpt-2")]
    merges = [tuple(merge.split(" ", 1)) for merge in fields["merges"]]
    backend = byte_pair_pipeline(pieces, merges, pattern)
    backend.add_tokens(
        [
            AddedToken(piece, normalized=False, special=kind == gguf.TokenType.CONTROL)
            for piece, kind in zip(pieces, fields["token_type"], strict=True)
            if kind in _ADDED
        ]
    )
    if fields.get("add_bos_token", pattern is not None):
        bos = pieces[fields["bos_token_id"]], fields["bos_token_id"]
        backend.post_processor = processors.TemplateProcessing([bos[0], "$A"], special_tokens=[bos])
    return str(backend.to_str()).encode()
