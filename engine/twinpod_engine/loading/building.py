"""From a folder and the options to a model on its device, with its weights."""

from dataclasses import replace
from pathlib import Path

import torch

from twinpod_engine import memory
from twinpod_engine.devices import choose_device, choose_dtype, limit_cublas_workspace
from twinpod_engine.errors import StartError
from twinpod_engine.layers.matrix import matrices_of
from twinpod_engine.layers.setup import ModelSetup
from twinpod_engine.loading.checkpoint import open_checkpoint
from twinpod_engine.loading.quantization import assemble, read_forms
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
from twinpod_engine.parallel.ranks import ALONE, IndivisibleError, Ranks
from twinpod_kernels.kernel_set import Kernels, pytorch_kernels, triton_kernels


def load_model(
    folder: Path,
    options: EngineOptions,
    kernels: Kernels | None = None,
    ranks: Ranks = ALONE,
    context_length: int | None = None,
) -> tuple[Model, Pooling]:
    """A `context_length` holds even past the model's own."""
    for plugin in options.plugin or ():
        load_plugin(plugin)
    checkpoint = open_checkpoint(folder, options)
    settings = checkpoint.settings
    forms = read_forms(settings)
    scheme = forms[0].scheme if forms else None
    architecture = model_class(settings.get("architectures") or ())
    whole = read_config(architecture.translate(settings, lambda name: read_json(folder / name)))
    config = whole.get_text_config()
    if issubclass(architecture, Reranker):
        pooling = read_scoring(folder, settings)
    else:
        pooling = read_pooling(folder, architecture.causal)
    device = choose_device(options)
    limit_cublas_workspace(device)
    trained_length = None if issubclass(architecture, GenerativeModel) else pooling.max_length
    setup = ModelSetup(
        config=config,
        whole_config=whole,
        kernels=kernels or (triton_kernels() if device.type == "cuda" else pytorch_kernels()),
        dtype=choose_dtype(options, config, device),
        device=device,
        context_length=context_length
        or _choose_context_length(options, architecture.longest_context(config), trained_length),
        ranks=ranks,
        quantization=options.quantization or (scheme if checkpoint.tensors is None else None),
        has_fp8_cache=options.kv_cache_dtype != "auto",
    )
    model = _build(architecture, setup)
    if options.quantization and not any(layer.is_bulk for layer in matrices_of(model)):
        raise StartError(f"--quantization is for decoders, and not for {architecture.__name__}")
    sizes = {layer: layer.byte_count(scheme) for layer in matrices_of(model)}
    memory.place_weights(sizes, options, device)
    if checkpoint.tensors is None:
        randomize_weights(model)
    else:
        load_weights(model, assemble(checkpoint.tensors, forms))
    return model, pooling


def load_draft_model(options: EngineOptions, main: Model) -> Model | None:
    if options.speculate and options.speculate_model:
        raise StartError("give either --speculate or --speculate-model, and not both")
    if options.most_drafts and not isinstance(main, GenerativeModel):
        raise StartError(
            f"speculation is for a model that generates; {type(main).__name__} does not"
        )
    if options.speculate_model is None:
        return None
    folder, setup = Path(options.speculate_model), main.setup
    try:
        draft, _ = load_model(
            folder, options.of_draft, setup.kernels, setup.ranks, setup.context_length
        )
    except StartError as error:
        raise StartError(f"--speculate-model: {error}") from error
    if not isinstance(draft, GenerativeModel):
        raise StartError(f"--speculate-model is a {type(draft).__name__}, which does not generate")
    if (size := draft.setup.config.vocab_size) != setup.config.vocab_size:
        raise StartError(
            f"--speculate-model has {size} tokens and the model has {setup.config.vocab_size}; "
            "they need the same vocabulary"
        )
    return draft


def _build(architecture: type[Model], setup: ModelSetup) -> Model:
    try:
        model = architecture(setup)
    except IndivisibleError as error:
        counts = range(1, setup.config.num_attention_heads + 1)
        sizes = ", ".join(str(count) for count in counts if _divides(architecture, setup, count))
        raise StartError(
            f"--tensor-parallel-size {setup.ranks.count} does not divide the model's {error}; "
            f"these sizes do: {sizes}"
        ) from None
    if setup.ranks.count > 1 and not any(layer.is_divided for layer in matrices_of(model)):
        raise StartError(f"{architecture.__name__} runs only with --tensor-parallel-size 1")
    return model


def _divides(architecture: type[Model], setup: ModelSetup, count: int) -> bool:
    try:
        architecture(replace(setup, device=torch.device("meta"), ranks=Ranks(count=count)))
    except IndivisibleError:
        return False
    return True


def _choose_context_length(options: EngineOptions, longest: int, trained_length: int | None) -> int:
    if (options.max_model_len or 0) > longest:
        raise StartError(
            f"--max-model-len is {options.max_model_len}, but the model has {longest} positions"
        )
    return options.max_model_len or min(longest, trained_length or longest)
