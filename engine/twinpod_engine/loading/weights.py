"""Fills a model's layers, strictly: a missing, unused or misshapen tensor stops the start."""

import hashlib
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from math import prod

import torch
from torch import Tensor
from tqdm import tqdm

from twinpod_engine.errors import StartError
from twinpod_engine.layers.layer import Layer, Place
from twinpod_engine.layers.matrix import matrices_of
from twinpod_engine.models.model import Model

_DUMMY_RANGE = 1e-3
_DIGEST_SAMPLES = 4096
_SCALE = "_scale_inv"


def load_weights(model: Model, tensors: Iterable[tuple[str, Tensor]]) -> None:
    missing = _places(model)
    optional: dict[str, Tensor] = {}
    total = sum(prod(place.shape) for place in missing.values())
    with tqdm(desc="Loading weights", total=total, unit="", unit_scale=True, disable=None) as bar:
        for full_name, tensor in _widened(tensors, model):
            name = model.layout.renamed(full_name)
            if any(fnmatchcase(name, pattern) for pattern in model.layout.ignored):
                continue
            if name in model.layout.optional:
                optional[name] = tensor
                continue
            _checked(full_name, tensor, missing.pop(name, None)).fill(tensor)
            bar.update(prod(tensor.shape))
    if missing:
        more = f" and {len(missing) - 1} more tensors" if len(missing) > 1 else ""
        raise StartError(f"the checkpoint lacks {next(iter(missing))}{more}")
    for name, tensor in optional.items():
        model.take_optional(name, tensor)


def _widened(tensors: Iterable[tuple[str, Tensor]], model: Model) -> Iterator[tuple[str, Tensor]]:
    """A tensor in FP8 waits for its scale, or the scale for it."""
    codes: dict[str, Tensor] = {}
    scales: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if name.endswith(_SCALE) and tensor.numel() == 1:
            scales[name := name.removesuffix(_SCALE)] = tensor
        elif tensor.dtype == torch.float8_e4m3fn:
            codes[name] = tensor
        elif not name.endswith(".activation_scale"):
            yield name, tensor
        if name in codes and name in scales:
            yield name, codes.pop(name).float() * scales.pop(name).item()
    for name in codes:
        raise StartError(f"the checkpoint lacks {model.layout.renamed(name)}{_SCALE}")
    for name in scales:
        raise StartError(f"the checkpoint has a scale for {name}, which is not in FP8")


def _checked(name: str, tensor: Tensor, place: Place | None) -> Place:
    if place is None:
        raise StartError(f"the checkpoint has {name}, for which the model has no place")
    if not tensor.is_floating_point():
        raise StartError(f"{name} is of the type {tensor.dtype}, which is not supported")
    if list(tensor.shape) != list(place.shape):
        raise StartError(
            f"{name} has the shape {list(tensor.shape)}, "
            f"but config.json calls for {list(place.shape)}"
        )
    return place


def randomize_weights(model: Model) -> None:
    setup, places = model.setup, _places(model).values()
    generator = torch.Generator(setup.device).manual_seed(0)
    # One buffer for all. Many would leave holes between the weights, which the KV cache pays for.
    noise = setup.parameter(max(prod(place.shape) for place in places))
    for shape, fill in places:
        part = noise[: prod(shape)].uniform_(-_DUMMY_RANGE, _DUMMY_RANGE, generator=generator)
        fill(part.view(*shape))


def weights_digest(model: Model) -> str:
    """Hash the settings, the dtype, and an even sample of every tensor on every rank.

    Hashing every byte would double the loading time. Training changes nearly every value of the
    tensors that it touches, so a sample tells fine-tunes apart.
    """
    settings = model.setup.whole_config.to_dict()
    del settings["transformers_version"]
    digest = hashlib.sha256(f"{model.setup.dtype}{sorted(settings.items())}".encode())
    held = (tensor for matrix in matrices_of(model) for tensor in matrix.tensors)
    for tensor in (*model.parameters(), *held):
        sample = tensor.flatten()[:: tensor.numel() // _DIGEST_SAMPLES | 1]
        digest.update(sample.float().cpu().numpy().tobytes())
    return hashlib.sha256(b"".join(model.setup.ranks.poll(digest.digest()))).hexdigest()


def _places(model: Model) -> dict[str, Place]:
    """Give the place for each of the checkpoint's tensors, by its name after the renames."""
    places: dict[str, Place] = {}
    for path, layer in model.named_modules():  # a tied layer comes once
        if isinstance(layer, Layer):
            sources = model.layout.names_of(path)
            for kind, each in layer.places(len(sources)):
                names = (f"{source}.{kind}".lstrip(".") for source in sources)
                places.update(zip(names, each, strict=True))
    return places
