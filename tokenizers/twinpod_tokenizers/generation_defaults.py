"""How a model's authors ask for it to be sampled."""

import math
from dataclasses import dataclass
from typing import Any, Self

from twinpod_tokenizers.bundle import Bundle
from twinpod_tokenizers.errors import BundleError
from twinpod_tokenizers.vocabulary import Vocabulary

_GENERATION_CONFIG = "generation_config.json"
_MODEL_CONFIG = "config.json"


@dataclass(frozen=True, slots=True)
class GenerationDefaults:
    """A setting is None where the model's files do not give it."""

    eos_ids: frozenset[int] = frozenset()
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    @classmethod
    def from_bundle(cls, bundle: Bundle, vocabulary: Vocabulary) -> Self:
        generation = bundle.settings(_GENERATION_CONFIG)
        model = bundle.settings(_MODEL_CONFIG)

        # Repositories disagree with themselves on which token ends a reply, so any of them does.
        eos_ids = {
            *_eos_ids(generation, _GENERATION_CONFIG),
            *_eos_ids(model, _MODEL_CONFIG),
            *_eos_ids(model.get("text_config") or {}, _MODEL_CONFIG),
        }
        if vocabulary.eos_id is not None:
            eos_ids.add(vocabulary.eos_id)

        greedy = generation.get("do_sample") is False
        top_k = _number(generation, "top_k")
        return cls(
            eos_ids=frozenset(eos_ids),
            temperature=0.0 if greedy else _number(generation, "temperature"),
            # Some files write -1 for no limit, and others 0.
            top_k=None if top_k is None else max(int(top_k), 0),
            top_p=_number(generation, "top_p"),
            min_p=_number(generation, "min_p"),
            repetition_penalty=_number(generation, "repetition_penalty"),
        )


def _eos_ids(settings: dict[str, Any], file_name: str) -> list[int]:
    value = settings.get("eos_token_id")
    if value is None:
        return []
    ids = value if isinstance(value, list) else [value]
    if any(type(token_id) is not int for token_id in ids):
        raise BundleError(f"{file_name}: eos_token_id is {value!r}, not an id or a list of ids")
    return [token_id for token_id in ids if token_id >= 0]  # -1 means that there is none


def _number(settings: dict[str, Any], key: str) -> float | None:
    value = settings.get(key)
    if value is None:
        return None
    if type(value) not in (int, float) or not math.isfinite(value):
        raise BundleError(f"{_GENERATION_CONFIG}: {key} is {value!r}, not a number")
    return float(value)
