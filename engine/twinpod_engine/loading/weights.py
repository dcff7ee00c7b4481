"""Fills a model's parameters, strictly: a missing, unused or misshapen tensor stops the start."""

import hashlib
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch
from torch import Tensor
from tqdm import tqdm

from twinpod_engine.errors import StartError
from twinpod_engine.layers.layer import Layer
from twinpod_engine.models.model import Model

_DUMMY_RANGE = 1e-3
_DIGEST_SAMPLES = 4096


def load_weights(model: Model, tensors: Iterable[tuple[str, Tensor]]) -> None:
    missing = _destinations(model)
    total = sum(destination.nbytes for destination in missing.values())
    with tqdm(desc="Loading weights", total=total, unit="B", unit_scale=True, disable=None) as bar:
        for full_name, tensor in tensors:
            name = full_name
            for pattern, replacement in model.layout.renames.items():
                name = re.sub(pattern, replacement, name)
            if any(fnmatchcase(name, pattern) for pattern in model.layout.ignored):
                continue
            if name not in missing:
                raise StartError(
                    f"the checkpoint has {full_name}, for which the model has no place"
                )
            destination = missing.pop(name)
            if tensor.shape != destination.shape:
                raise StartError(
                    f"{full_name} has the shape {list(tensor.shape)}, "
                    f"but config.json calls for {list(destination.shape)}"
                )
            destination.copy_(tensor)
            bar.update(destination.nbytes)
    if missing:
        more = f" and {len(missing) - 1} more tensors" if len(missing) > 1 else ""
        raise StartError(f"the checkpoint lacks {next(iter(missing))}{more}")


def randomize_weights(model: Model) -> None:
    generator = torch.Generator(model.setup.device).manual_seed(0)
    for parameter in model.parameters():
        parameter.uniform_(-_DUMMY_RANGE, _DUMMY_RANGE, generator=generator)


def weights_digest(model: Model) -> str:
    """Hash the settings, the dtype, and an even sample of every parameter.

    Hashing every byte would double the loading time. Training changes nearly every value of the
    tensors that it touches, so a sample tells fine-tunes apart.
    """
    settings = model.setup.whole_config.to_dict()
    del settings["transformers_version"]
    digest = hashlib.sha256(f"{model.setup.dtype}{sorted(settings.items())}".encode())
    for parameter in model.parameters():
        sample = parameter.flatten()[:: parameter.numel() // _DIGEST_SAMPLES | 1]
        digest.update(sample.float().cpu().numpy().tobytes())
    return digest.hexdigest()


def _destinations(model: Model) -> dict[str, Tensor]:
    """Give the view of a parameter that each of the checkpoint's tensors is copied to."""
    destinations: dict[str, Tensor] = {}
    for path, layer in model.named_modules():  # a tied layer comes once
        if not isinstance(layer, Layer):
            continue
        numbers = re.findall(r"\b\d+\b", path)
        sources = model.layout.sources[re.sub(r"\b\d+\b", "{0}", path)]
        for kind, parameter in layer.named_parameters(recurse=False):
            names = [f"{source.format(*numbers)}.{kind}".lstrip(".") for source in sources]
            parts = layer.parts(parameter) if len(names) > 1 else [parameter]
            destinations.update(zip(names, parts, strict=True))
    return destinations
