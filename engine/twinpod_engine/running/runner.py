"""Queues a plan on the device: update the tables, run the model, then sample and pool."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, compress

import numpy as np
import torch
from torch import Tensor

from twinpod_engine.loading.settings import Pooling
from twinpod_engine.models.model import GenerativeModel, Model
from twinpod_engine.running.forward import Forward
from twinpod_engine.running.layout import StepLayout, StepSize
from twinpod_engine.running.pooler import Pooler, Share
from twinpod_engine.running.sampler import Sampler
from twinpod_engine.running.sequences import Sequences
from twinpod_engine.running.transfer import download
from twinpod_engine.scheduling.plan import Plan, StepResult
from twinpod_engine.submission import Generation


@dataclass(frozen=True, slots=True)
class Step:
    """A plan on its way through the device. Its tensors are on the host, and still being filled."""

    plan: Plan
    tokens: tuple[Sequence[int], Tensor] | None  # the rows that were sampled, and their tokens
    vectors: tuple[Pooler, Share, Tensor] | None
    done: torch.cuda.Event | None

    def wait(self) -> StepResult:
        """The one place where the host waits for the GPU."""
        if self.done is not None:
            self.done.synchronize()
        tokens, embeddings = {}, {}
        if self.tokens is not None:
            rows, sampled = self.tokens
            tokens = dict(zip(rows, sampled.view(len(rows), -1).tolist(), strict=True))
        if self.vectors is not None:
            pooler, share, vectors = self.vectors
            finished = zip(share.finished.items(), vectors, strict=True)
            embeddings = {row: pooler.finish(vector, task) for (row, task), vector in finished}
        return StepResult(tokens, embeddings)


class Runner:
    def __init__(
        self, model: Model, pooling: Pooling, sequences: Sequences, page_count: int
    ) -> None:
        setup = model.setup
        self._model = model
        self._sequences = sequences
        self._forward = Forward(model, sequences, page_count)
        self._pooler = Pooler(pooling, sequences.spare_row, setup.config.hidden_size, setup.device)
        self._sampler = Sampler(model, sequences) if isinstance(model, GenerativeModel) else None

    @torch.inference_mode()
    def launch(self, plan: Plan) -> Step:
        self._sequences.update(plan)
        if plan.admissions:
            self._admit(plan)

        sampled_rows = list(compress(plan.rows, plan.yields))
        ends = compress(accumulate(plan.counts), plan.yields)
        outputs = np.fromiter(ends, np.int64, len(sampled_rows)) - 1
        if share := self._pooler.share(plan):
            outputs = np.concatenate((outputs, share.tokens))
        states = self._forward.run(StepLayout(plan, outputs, self._model.head_shape))

        tokens, vectors, count = None, None, len(sampled_rows)
        if self._sampler and sampled_rows:
            sampled = self._sampler.sample(states[:count], sampled_rows, max(plan.lengths))
            tokens = sampled_rows, download(sampled[:count])
        if share:
            pooled = self._pooler.pool(states[count : len(outputs)], share)
            vectors = self._pooler, share, download(pooled)
        done = torch.cuda.current_stream().record_event() if states.is_cuda else None
        return Step(plan, tokens, vectors, done)

    @torch.inference_mode()
    def rehearse(self, size: StepSize) -> None:
        """Launch every kernel that a step of this size could, and change nothing."""
        states = self._forward.rehearse(size)
        if self._sampler:
            self._sampler.rehearse(states[: self._sequences.spare_row])

    @torch.inference_mode()
    def capture(self, sizes: Sequence[StepSize]) -> None:
        """From now on, replay CUDA graphs for the steps that these sizes hold."""
        self._forward.capture(sizes)
        if self._sampler:
            self._sampler.capture([size.tokens for size in sizes if size.outputs is None])

    def _admit(self, plan: Plan) -> None:
        for admission in plan.admissions:
            self._pooler.admit(admission)
            if self._sampler and isinstance(admission.task, Generation):
                self._sampler.admit(admission, admission.task)
        if self._sampler:
            self._sampler.flush()
