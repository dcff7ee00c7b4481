"""Fills a model's parameters, strictly: a missing, unused or misshapen tensor stops the start."""

import hashlib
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
_SCALE = "_scale_inv"


def load_weights(model: Model, tensors: Iterable[tuple[str, Tensor]]) -> None:
    destinations = _destinations(model)
    missing = dict(destinations)
    scales: dict[str, Tensor] = {}  # for tensors in FP8, which are widened as they are copied
    unscaled: list[str] = []
    optional: dict[str, Tensor] = {}
    total = sum(destination.nbytes for destination in missing.values())
    with tqdm(desc="Loading weights", total=total, unit="B", unit_scale=True, disable=None) as bar:
        for full_name, tensor in tensors:
            name = model.layout.renamed(full_name)
            if any(
                fnmatchcase(name, each) for each in (*model.layout.ignored, "*.activation_scale")
            ):
                continue
            if name in model.layout.optional:
                optional[name] = tensor
                continue
            if name.endswith(_SCALE) and tensor.numel() == 1:
                scales[name.removesuffix(_SCALE)] = tensor.float().reshape(())
                continue
            destination = _place_for(full_name, tensor, missing.pop(name, None))
            destination.copy_(tensor)
            unscaled += [name] * (tensor.element_size() == 1)
            bar.update(destination.nbytes)
    lacking = [*missing, *(name + _SCALE for name in unscaled if name not in scales)]
    if lacking:
        more = f" and {len(lacking) - 1} more tensors" if len(lacking) > 1 else ""
        raise StartError(f"the checkpoint lacks {lacking[0]}{more}")
    for name, scale in scales.items():
        if name not in unscaled:
            raise StartError(f"the checkpoint has a scale for {name}, which is not in FP8")
        destinations[name].mul_(scale.item())
    for name, tensor in optional.items():
        model.take_optional(name, tensor)


def _place_for(name: str, tensor: Tensor, destination: Tensor | None) -> Tensor:
    if destination is None:
        raise StartError(f"the checkpoint has {name}, for which the model has no place")
    if not tensor.is_floating_point():
        raise StartError(f"{name} is of the type {tensor.dtype}, which is not supported")
    if tensor.shape != destination.shape:
        raise StartError(
            f"{name} has the shape {list(tensor.shape)}, "
            f"but config.json calls for {list(destination.shape)}"
        )
    return destination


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
        for kind, parameter in layer.named_parameters(recurse=False):
            names = [f"{source}.{kind}".lstrip(".") for source in model.layout.names_of(path)]
            parts = layer.parts(parameter) if len(names) > 1 else [parameter]
            destinations.update(zip(names, parts, strict=True))
    return destinations
