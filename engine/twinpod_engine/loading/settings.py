"""Reads a checkpoint's settings: the model's, and the pooling that sentence-transformers saves."""

import copy
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from twinpod_engine.errors import StartError

_OLD_POOLING_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_lasttoken": "lasttoken",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_weightedmean_tokens": "weightedmean",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Pooling:
    mode: str  # by sentence-transformers' names
    normalize: bool
    max_length: int | None = None
    sigmoid: bool = False


def read_json(path: Path) -> dict[str, Any]:
    settings = _parse(path)
    if not isinstance(settings, dict):
        raise StartError(f"{path} does not hold a JSON object")
    return settings


def read_config(settings: dict[str, Any]) -> Any:
    """Have transformers fill in the defaults, and settle the old and new spellings of rope."""
    try:
        whole = AutoConfig.for_model(**copy.deepcopy(settings))
    except Exception as error:  # its validators raise many kinds
        raise StartError(f"config.json is not valid: {' '.join(str(error).split())}") from error
    if (text := whole.get_text_config()) is not whole:
        # Either level can say these. The outer class's own default for tying does not count.
        text.tie_word_embeddings = settings.get("tie_word_embeddings") or getattr(
            text, "tie_word_embeddings", False
        )
        text.dtype = whole.dtype or text.dtype
    return whole


def read_pooling(folder: Path, causal: bool) -> Pooling:
    if not (folder / "modules.json").exists():
        # What sentence-transformers does with a bare model, but for normalizing a decoder's vector.
        return Pooling(mode="lasttoken" if causal else "mean", normalize=causal)
    paths = _module_paths(folder / "modules.json")
    if paths.keys() - {"Normalize"} != {"Transformer", "Pooling"}:
        raise StartError(
            f"modules.json lists {', '.join(paths)}; "
            "only Transformer, Pooling and an optional Normalize are supported"
        )
    return Pooling(
        mode=_pooling_mode(folder / paths["Pooling"] / "config.json"),
        normalize="Normalize" in paths,
        max_length=_trained_length(folder),
    )


def read_scoring(folder: Path, config: dict[str, Any]) -> Pooling:
    """A cross-encoder's activation has had three homes. These are newest first."""
    path = folder / "config_sentence_transformers.json"
    activation = (
        (read_json(path).get("activation_fn") if path.exists() else None)
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    name = str(activation).rpartition(".")[2]
    if name not in ("Sigmoid", "Identity"):
        raise StartError(f"the scores' activation is {activation}; only Sigmoid and Identity work")
    return Pooling(
        mode="cls", normalize=False, max_length=_trained_length(folder), sigmoid=name == "Sigmoid"
    )


def _parse(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartError(f"cannot read {path}: {error}") from error


def _module_paths(path: Path) -> dict[str, str]:
    """Give each module's folder, by the name of its class."""
    try:
        return {module["type"].rpartition(".")[2]: str(module["path"]) for module in _parse(path)}
    except (AttributeError, KeyError, TypeError):
        raise StartError(f"{path} does not list modules, each with a type and a path") from None


def _pooling_mode(path: Path) -> str:
    settings = read_json(path)
    old = [mode for key, mode in _OLD_POOLING_KEYS.items() if settings.get(key)]
    match settings.get("pooling_mode", old):
        case str(mode) | [str(mode)] if mode in _OLD_POOLING_KEYS.values():
            return mode
        case modes:
            raise StartError(f"{path} asks for pooling by {modes}; exactly one known mode works")


def _trained_length(folder: Path) -> int | None:
    """sentence-transformers has kept it in either file, by release."""
    for name, key in (
        ("sentence_bert_config.json", "max_seq_length"),
        ("tokenizer_config.json", "model_max_length"),
    ):
        if (folder / name).exists() and (length := read_json(folder / name).get(key)):
            if not isinstance(length, int | float) or not length >= 1:
                raise StartError(f"{folder / name} sets {key} to {length!r}, which is no length")
            return int(min(length, sys.maxsize))
    return None
