"""Builds an engine from a checkpoint folder: load, size the cache, compile, capture."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from twinpod_engine import memory
from twinpod_engine.engine import Engine
from twinpod_engine.errors import StartError
from twinpod_engine.loading.building import load_model
from twinpod_engine.loading.settings import (
    Pooling,
)
from twinpod_engine.loading.weights import weights_digest
from twinpod_engine.lora.library import Library
from twinpod_engine.lora.reading import read_adapter
from twinpod_engine.lora.residents import Residents
from twinpod_engine.models.model import GenerativeModel, Model, Reranker
from twinpod_engine.models.vision_language import VisionLanguageModel
from twinpod_engine.options import EngineOptions
from twinpod_engine.report import Capabilities
from twinpod_engine.running.graphs import step_sizes
from twinpod_engine.running.layout import StepSize
from twinpod_engine.running.runner import Runner
from twinpod_engine.running.sequences import Sequences
from twinpod_engine.running.vision import Vision
from twinpod_engine.scheduling.pages import PagePool
from twinpod_engine.scheduling.scheduler import Policy, Scheduler
from twinpod_engine.submission import ImageIntake
from twinpod_kernels.kernel_set import Kernels

logger = logging.getLogger(__name__)


def start_engine(
    folder: Path,
    options: EngineOptions,
    kernels: Kernels | None = None,
    intake: ImageIntake | None = None,
) -> Engine:
    """Raises StartError. The kernels default to Triton's on a GPU, and PyTorch's on a CPU.

    With no `intake`, a model that has a tower takes text alone.
    """
    try:
        with torch.inference_mode():
            model, pooling = load_model(folder, options, kernels)
            return _assemble(model, pooling, options, intake)
    except torch.OutOfMemoryError as error:
        raise StartError(f"too little GPU memory: {'.'.join(str(error).split('.')[:5])}") from error


def _assemble(
    model: Model, pooling: Pooling, options: EngineOptions, intake: ImageIntake | None
) -> Engine:
    setup, on_gpu = model.setup, model.setup.device.type == "cuda"
    page_size = options.block_size or (64 if on_gpu else 16)
    policy = _choose_policy(model, pooling, options)
    sequences = Sequences(policy.row_count, setup.context_length, page_size, setup.device)
    vision = None
    if intake and isinstance(model, VisionLanguageModel):
        vision = Vision(model, intake, sequences)
    residents = library = None
    if policy.adapter_slots:
        residents = Residents(model, policy.adapter_slots, options.max_lora_rank, policy.row_count)
        read = partial(read_adapter, model=model, most_rank=options.max_lora_rank)
        library = Library(read, _adapter_folders(options))
    # The largest step and the ladder's sizes between them reach every kernel.
    largest = StepSize(tokens=policy.token_budget, outputs=policy.token_budget, tiles=1, splits=0)
    ladder = step_sizes(model.head_shape, policy.row_count, policy.token_budget)
    if not model.causal:
        ladder = [replace(size, tiles=1, splits=0) for size in ladder]

    def rehearse(sizes: Sequence[StepSize]) -> None:
        runner = Runner(model, pooling, sequences, 0, vision, residents)
        for size in sizes:
            runner.rehearse(size)

    def largest_step() -> None:
        with vision.at_its_fullest(policy.image_cache_tokens) if vision else nullcontext():
            rehearse([largest])

    if on_gpu:
        with setup.kernels.compiling():
            rehearse([largest, *ladder])
    pool, context_length = _size_cache(model, options, policy, page_size, largest_step)
    runner = Runner(model, pooling, sequences, pool.page_count, vision, residents)
    if on_gpu:  # Run every kernel once, so that none compiles or loads while serving.
        runner.rehearse(largest)
        if model.causal and not options.enforce_eager:
            runner.capture(ladder)
        else:
            for size in ladder:
                runner.rehearse(size)
    capabilities = Capabilities(
        context_length=context_length,
        vocabulary_size=setup.config.vocab_size,
        embedding_size=model.state_size,
        generates=isinstance(model, GenerativeModel),
        reranks=isinstance(model, Reranker),
        sees=vision is not None,
    )
    return Engine(
        Scheduler(policy, pool), runner, capabilities, weights_digest(model), vision, library
    )


def _size_cache(
    model: Model,
    options: EngineOptions,
    policy: Policy,
    page_size: int,
    largest_step: Callable[[], None],
) -> tuple[PagePool, int]:
    """Give the pages, and the context length that they allow."""
    wanted = model.setup.context_length
    token_bytes = sum(2 * s.kv_heads * s.head_size * s.element_size for s in model.cache_shapes)
    if token_bytes == 0:  # an encoder's pages hold nothing, so it never lacks them
        return PagePool(policy.row_count * (wanted // page_size + 2), page_size), wanted

    page_bytes = page_size * token_bytes
    page_count = memory.count_pages(options, model.setup.device, page_bytes, largest_step)
    pool = PagePool(page_count, page_size)
    context_length = memory.fit_context(wanted, options, pool, page_bytes)
    logger.info("The KV cache holds %s tokens", f"{page_count * page_size:,}")
    if context_length < wanted:
        logger.warning("The context length is lowered to %d, to fit the cache", context_length)
    return pool, context_length


def _choose_policy(model: Model, pooling: Pooling, options: EngineOptions) -> Policy:
    on_gpu = model.setup.device.type == "cuda"
    budget = options.max_num_batched_tokens or (8192 if on_gpu else 512)
    return Policy(
        row_count=options.max_num_seqs or (512 if on_gpu else 64),
        token_budget=budget if model.causal else max(budget, model.setup.context_length),
        queue_limit=options.max_queued_requests,
        caches_prefixes=options.enable_prefix_caching and model.causal,
        causal=model.causal,
        pools_every_token=pooling.mode != "lasttoken",
        image_cache_tokens=max(options.image_cache_tokens, model.setup.context_length),
        adapter_slots=options.max_loras
        if options.lora_modules or options.allow_lora_updates
        else 0,
    )


def _adapter_folders(options: EngineOptions) -> dict[str, Path]:
    folders = {}
    for entry in options.lora_modules or ():
        name, _, path = entry.partition("=")
        if not (name and path) or name in folders:
            raise StartError(f"--lora-modules is {entry!r}; it must be NAME=PATH, with a new name")
        folders[name] = Path(path).expanduser()
    return folders
