"""The table of rotary position embeddings."""

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from twinpod_engine.errors import StartError
from twinpod_engine.layers.setup import ModelSetup

# The other kinds change their frequencies with a request's length, which a cache cannot follow.
_KINDS = ("default", "linear", "llama3", "yarn")


def rope_table(setup: ModelSetup, head_size: int) -> Tensor:
    """Give [positions, head_size] in float32: each pair's cosine, then each pair's sine."""
    settings = setup.config.rope_parameters
    kind = settings["rope_type"]
    if kind not in _KINDS:
        raise StartError(f"rope of type {kind!r} is not supported; these are: {', '.join(_KINDS)}")
    if settings.get("partial_rotary_factor", 1) != 1:
        raise StartError("rope on part of a head (partial_rotary_factor) is not supported")
    if kind == "default":
        exponents = torch.arange(0, head_size, 2) / head_size
        frequencies, magnitude = 1 / settings["rope_theta"] ** exponents, 1.0
    else:
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](setup.config)
    positions = torch.arange(setup.context_length, device=setup.device)
    angles = positions[:, None] * frequencies.to(setup.device)
    return torch.cat((angles.cos(), angles.sin()), dim=1) * magnitude
