"""From a folder and the options to a model on its device, with its weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from twinpod_engine import memory
from twinpod_engine.errors import StartError
from twinpod_engine.layers.setup import ModelSetup
from twinpod_engine.loading.checkpoint import open_checkpoint
from twinpod_engine.loading.settings import (
    Pooling,
    read_config,
    read_json,
    read_pooling,
    read_scoring,
)
from twinpod_engine.loading.weights import load_weights, randomize_weights
from twinpod_engine.models.model import GenerativeModel, Model, Reranker
from twinpod_engine.models.registry import load_plugin, model_class
from twinpod_engine.options import EngineOptions
from twinpod_kernels.kernel_set import Kernels, pytorch_kernels, triton_kernels


def load_model(
    folder: Path, options: EngineOptions, kernels: Kernels | None = None
) -> tuple[Model, Pooling]:
    for plugin in options.plugin or ():
        load_plugin(plugin)
    checkpoint = open_checkpoint(folder, options)
    settings = checkpoint.settings
    architecture = model_class(settings.get("architectures") or ())
    whole = read_config(architecture.translate(settings, lambda name: read_json(folder / name)))
    config = whole.get_text_config()
    if issubclass(architecture, Reranker):
        pooling = read_scoring(folder, settings)
    else:
        pooling = read_pooling(folder, architecture.causal)
    device = _choose_device(options)
    trained_length = None if issubclass(architecture, GenerativeModel) else pooling.max_length
    setup = ModelSetup(
        config=config,
        whole_config=whole,
        kernels=kernels or (triton_kernels() if device.type == "cuda" else pytorch_kernels()),
        dtype=_choose_dtype(options, config, device),
        device=device,
        context_length=_choose_context_length(
            options, architecture.longest_context(config), trained_length
        ),
    )
    outline = architecture(replace(setup, device=torch.device("meta")))
    memory.check_weights_fit(sum(parameter.nbytes for parameter in outline.parameters()), device)
    model = architecture(setup)
    if checkpoint.tensors is None:
        randomize_weights(model)
    else:
        load_weights(model, checkpoint.tensors)
    return model, pooling


def _choose_device(options: EngineOptions) -> torch.device:
    if options.device == "cpu" or (options.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise StartError("--device is cuda, but PyTorch finds no GPU")
    if torch.cuda.get_device_capability() < (8, 0):
        name = torch.cuda.get_device_name()
        raise StartError(f"the kernels need an Ampere GPU or newer, not {name}; use --device cpu")
    return torch.device("cuda", torch.cuda.current_device())


def _choose_dtype(options: EngineOptions, config: Any, device: torch.device) -> torch.dtype:
    automatic = (device.type == "cuda" and config.dtype) or torch.float32
    dtype: torch.dtype = automatic if options.dtype == "auto" else getattr(torch, options.dtype)
    return dtype


def _choose_context_length(options: EngineOptions, longest: int, trained_length: int | None) -> int:
    if (options.max_model_len or 0) > longest:
        raise StartError(
            f"--max-model-len is {options.max_model_len}, but the model has {longest} positions"
        )
    return options.max_model_len or min(longest, trained_length or longest)
