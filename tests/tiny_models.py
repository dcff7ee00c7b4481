"""Small random checkpoints, written by transformers in the published layout."""

import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

SIZES = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
}


def save_tiny_model(
    folder, architecture="mistral", shard_size="1GB", dtype=torch.float32, **overrides
):
    """Return the model. Its weights are large enough that a wrong mask or position shows."""
    torch.manual_seed(0)
    if architecture == "bert":
        config = AutoConfig.for_model(architecture, **SIZES | overrides)
        model = AutoModel.from_config(config)
    else:
        config = AutoConfig.for_model(
            architecture, **SIZES | {"num_key_value_heads": 2} | overrides
        )
        model = AutoModelForCausalLM.from_config(config)
    randomized(model).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return model


@torch.no_grad()
def randomized(model):
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            inputs = parameter[0].numel() if parameter.ndim > 3 else parameter.shape[-1]
            parameter.normal_(std=1.2 * inputs**-0.5)
        else:
            parameter.normal_(mean=0 if name.endswith("bias") else 1, std=0.2)
    return model.eval()
