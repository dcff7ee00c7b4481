"""The architectures that the engine knows, by the name in a checkpoint's config.json."""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

from twinpod_engine.errors import StartError

if TYPE_CHECKING:
    from twinpod_engine.models.model import Model

_MODELS = {
    "BertForSequenceClassification": "twinpod_engine.models.bert:BertForSequenceClassification",
    "BertModel": "twinpod_engine.models.bert:BertModel",
    "LlamaForCausalLM": "twinpod_engine.models.llama:LlamaForCausalLM",
    "LlamaModel": "twinpod_engine.models.llama:LlamaModel",
    "MistralForCausalLM": "twinpod_engine.models.llama:LlamaForCausalLM",
    "MistralModel": "twinpod_engine.models.llama:LlamaModel",
    "MixtralForCausalLM": "twinpod_engine.models.mixtral:MixtralForCausalLM",
}


def architectures() -> list[str]:
    return sorted(_MODELS)


def model_class(names: Sequence[str]) -> "type[Model]":
    """Import the first of the named architectures that is known."""
    for name in names:
        if name in _MODELS:
            return cast("type[Model]", resolve_name(_MODELS[name]))
    wanted = " or ".join(names) or "an unnamed architecture"
    raise StartError(f"{wanted} is not supported; these are: {', '.join(architectures())}")
