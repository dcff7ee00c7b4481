"""The architectures that the engine knows, by the name in a checkpoint's config.json."""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

from twinpod_engine.errors import StartError

if TYPE_CHECKING:
    from twinpod_engine.models.model import Model

_MODELS = {
    "BertForSequenceClassification": "bert:BertForSequenceClassification",
    "BertModel": "bert:BertModel",
    "Idefics3ForConditionalGeneration": "idefics3:Idefics3ForConditionalGeneration",
    "LlamaForCausalLM": "llama:LlamaForCausalLM",
    "LlamaModel": "llama:LlamaModel",
    "LlavaForConditionalGeneration": "llava:LlavaForConditionalGeneration",
    "LlavaLlamaForCausalLM": "llava:YiVLForCausalLM",
    "LlavaNextForConditionalGeneration": "llava:LlavaNextForConditionalGeneration",
    "Mistral3ForConditionalGeneration": "pixtral:Mistral3ForConditionalGeneration",
    "MistralForCausalLM": "llama:LlamaForCausalLM",
    "MistralModel": "llama:LlamaModel",
    "MixtralForCausalLM": "mixtral:MixtralForCausalLM",
    "Qwen2VLForConditionalGeneration": "qwen2_vl:Qwen2VLForConditionalGeneration",
    "YiVLForCausalLM": "llava:YiVLForCausalLM",
}


def architectures() -> list[str]:
    return sorted(_MODELS)


def model_class(names: Sequence[str]) -> "type[Model]":
    """Import the first of the named architectures that is known."""
    for name in names:
        if name in _MODELS:
            return cast("type[Model]", resolve_name(f"twinpod_engine.models.{_MODELS[name]}"))
    wanted = " or ".join(names) or "an unnamed architecture"
    raise StartError(f"{wanted} is not supported; these are: {', '.join(architectures())}")
