"""From a loaded model to a runner that is ready: size the cache, compile, capture."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from twinpod_engine import memory
from twinpod_engine.loading.settings import Pooling
from twinpod_engine.lora.residents import Residents
from twinpod_engine.models.model import Model
from twinpod_engine.models.vision_language import VisionLanguageModel
from twinpod_engine.options import EngineOptions
from twinpod_engine.running.graphs import step_sizes
from twinpod_engine.running.layout import StepSize
from twinpod_engine.running.runner import Runner
from twinpod_engine.running.sequences import Sequences
from twinpod_engine.running.vision import Vision
from twinpod_engine.scheduling.pages import PagePool
from twinpod_engine.scheduling.scheduler import Policy
from twinpod_engine.submission import ImageIntake

logger = logging.getLogger(__name__)


class Ready(NamedTuple):
    runner: Runner
    pool: PagePool
    context_length: int
    vision: Vision | None


def warm_up(
    model: Model,
    pooling: Pooling,
    options: EngineOptions,
    policy: Policy,
    intake: ImageIntake | None,
) -> Ready:
    setup, on_gpu = model.setup, model.setup.device.type == "cuda"
    page_size = options.block_size or (64 if on_gpu else 16)
    sequences = Sequences(policy.row_count, setup.context_length, page_size, setup.device)
    vision = None
    if intake and isinstance(model, VisionLanguageModel):
        vision = Vision(model, intake, sequences)
    residents = None
    if policy.adapter_slots:
        residents = Residents(model, policy.adapter_slots, options.max_lora_rank, policy.row_count)
    # The largest step and the ladder's sizes between them reach every kernel.
    largest = StepSize(tokens=policy.token_budget, outputs=policy.token_budget, tiles=1, splits=0)
    ladder = step_sizes(model.own_heads, policy.row_count, policy.token_budget)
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
        if model.causal and not options.enforce_eager and setup.ranks.allow_graphs:
            runner.capture(ladder)
        else:
            for size in ladder:
                runner.rehearse(size)
    return Ready(runner, pool, context_length, vision)


def _size_cache(
    model: Model,
    options: EngineOptions,
    policy: Policy,
    page_size: int,
    largest_step: Callable[[], None],
) -> tuple[PagePool, int]:
    """Give the pages, and the context length that they allow."""
    wanted = model.setup.context_length
    token_bytes = model.cache_bytes
    if token_bytes == 0:  # an encoder's pages hold nothing, so it never lacks them
        return PagePool(policy.row_count * (wanted // page_size + 2), page_size), wanted

    page_bytes = page_size * token_bytes
    page_count = memory.count_pages(options, model.setup.device, page_bytes, largest_step)
    pool = PagePool(min(model.setup.ranks.poll(page_count)), page_size)
    context_length = memory.fit_context(wanted, options, pool, page_bytes)
    logger.info("The KV cache holds %s tokens", f"{pool.page_count * page_size:,}")
    if context_length < wanted:
        logger.warning("The context length is lowered to %d, to fit the cache", context_length)
    return pool, context_length
