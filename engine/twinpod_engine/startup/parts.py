"""Puts an engine's runners together: the model's, and that of any encoder or drafter."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple, Protocol

from twinpod_engine.api.options import EngineOptions
from twinpod_engine.api.submission import Intake
from twinpod_engine.cache.layout import CacheLayout
from twinpod_engine.cache.storage import CacheStorage
from twinpod_engine.device import defaults
from twinpod_engine.layers.setup import ModelSetup
from twinpod_engine.loading.drafters import cache_specs
from twinpod_engine.loading.pooling import Pooling
from twinpod_engine.lora.device_adapters import DeviceAdapters
from twinpod_engine.models.draft_heads.head import DraftHead
from twinpod_engine.models.encoder_decoder import EncoderDecoder
from twinpod_engine.models.model import Model
from twinpod_engine.running.capture_sizes import (
    capture_sizes,
    clip_capture_sizes,
    encoder_capture_sizes,
    prefill_size,
)
from twinpod_engine.running.encoder import EncoderRunner
from twinpod_engine.running.forward import Forward
from twinpod_engine.running.runner import Drafter, Runner
from twinpod_engine.running.sequences import Sequences
from twinpod_engine.running.step_buffer import StepSize
from twinpod_engine.running.tap import StateTap
from twinpod_engine.running.towers import tower_runner
from twinpod_engine.scheduling.config import SchedulerConfig
from twinpod_engine.speculation.draft_head import HeadDrafter
from twinpod_engine.speculation.draft_model import ModelDrafter
from twinpod_engine.speculation.ngram import NgramDrafter


class Capturable(Protocol):
    def dummy_run(self, sizes: Sequence[StepSize]) -> None: ...
    def capture(self, sizes: Sequence[StepSize]) -> None: ...


class Stage(NamedTuple):
    """What runs one model. Between them, its sizes reach every kernel."""

    runner: Capturable
    largest: StepSize
    capture_sizes: Sequence[StepSize]


class RunnerParts:
    """All but the KV cache, whose size is known only once the rest has run."""

    def __init__(
        self,
        model: Model,
        drafter: Model | None,
        pooling: Pooling,
        options: EngineOptions,
        config: SchedulerConfig,
        intake: Intake | None,
    ) -> None:
        self._model, self._drafter, self._pooling = model, drafter, pooling
        self._options, self._config, setup = options, config, model.setup
        specs = model.cache_specs + (cache_specs(drafter) if drafter else [])
        self.layout = CacheLayout(
            specs, defaults.page_size(options, setup.device), model.state_specs
        )
        self._sequences = Sequences(config.row_count, setup.context_length, setup.device)
        self.tower = tower_runner(
            model.encoder if isinstance(model, EncoderDecoder) else model, intake
        )
        self._adapters = self._tap = None
        if slots := config.adapter_slots:
            self._adapters = DeviceAdapters(model, slots, options.max_lora_rank, config.row_count)
        if isinstance(drafter, DraftHead):
            self._tap = StateTap(setup, drafter.tapped_layers, config.token_budget)

    def build(self, slab_count: int) -> tuple[Runner, list[Stage]]:
        """Give the main model's runner, and a stage for every model, that one first."""
        model, sequences, setup = self._model, self._sequences, self._model.setup
        cache = CacheStorage(
            self.layout, slab_count, setup.row_count, setup.context_length, setup.device
        )
        if isinstance(model, EncoderDecoder):
            encoder = EncoderRunner(model, cache, self.tower, self._config.token_budget)
            main = Runner(Forward(model, sequences, cache), self._pooling, encoder=encoder)
            return main, [self._stage(main), self._encoder_stage(encoder, model.encoder.setup)]
        drafter, stages = self._build_drafter(cache)
        forward = Forward(
            model, sequences, cache, tower=self.tower, adapters=self._adapters, tap=self._tap
        )
        main = Runner(forward, self._pooling, drafter, most_draws=self._config.most_draws)
        return main, [self._stage(main), *stages]

    def run_largest_step(self) -> None:
        tower, config = self.tower, self._config
        with tower.at_its_fullest(config.image_cache_tokens) if tower else nullcontext():
            for stage in self.build(slab_count=0)[1]:
                stage.runner.dummy_run([stage.largest])

    def _build_drafter(self, cache: CacheStorage) -> tuple[Drafter | None, list[Stage]]:
        model, sequences, budget = self._drafter, self._sequences, self._config.token_budget
        first_layer = len(self._model.cache_specs)
        if model is None:
            return NgramDrafter(sequences) if self._options.speculate else None, []
        if isinstance(model, DraftHead):
            assert self._tap is not None
            head = HeadDrafter(model, self._tap, sequences, cache, first_layer)
            return head, [Stage(head, head.largest_size(budget), head.capture_sizes(budget))]
        own = sequences.with_own_lengths()
        runner = Runner(Forward(model, own, cache, first_cache_layer=first_layer), self._pooling)
        return ModelDrafter(runner, own, sequences, budget), [self._stage(runner)]

    def _stage(self, runner: Runner) -> Stage:
        shapes, model = runner.forward.work_shapes, runner.forward.model
        budget, setup = self._config.token_budget, model.setup
        if model.causal:
            sizes = capture_sizes(shapes, runner.most_draws, budget, setup.config.hidden_size)
        else:
            sizes = encoder_capture_sizes(shapes, setup.row_count, budget, setup.config.hidden_size)
        return Stage(runner, prefill_size(shapes, budget, budget), sizes)

    def _encoder_stage(self, runner: EncoderRunner, setup: ModelSetup) -> Stage:
        shapes, budget = runner.work_shapes, self._config.token_budget
        if self.tower:
            sizes = clip_capture_sizes(shapes, setup.row_count, budget, setup.context_length)
        else:
            sizes = encoder_capture_sizes(shapes, setup.row_count, budget, setup.config.hidden_size)
        return Stage(runner, prefill_size(shapes, budget, budget), sizes)
