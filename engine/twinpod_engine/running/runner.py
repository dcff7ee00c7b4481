"""Queues a plan on the device: update the tables, run the model, then sample, score and pool."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, compress
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from twinpod_engine.api.submission import Generation
from twinpod_engine.cache.host_tier import Copies, CopyProgress
from twinpod_engine.device.clock import DeviceClock
from twinpod_engine.device.transfer import download
from twinpod_engine.loading.pooling import Pooling
from twinpod_engine.models.model import GenerativeModel
from twinpod_engine.running.draft_states import DraftStates, copy_states
from twinpod_engine.running.draft_tokens import DraftDownload, overwrite_drafts
from twinpod_engine.running.encoder import EncoderRunner
from twinpod_engine.running.forward import Forward
from twinpod_engine.running.logprobs import Scorer, Scores, Span, sources
from twinpod_engine.running.pooler import Pooler, Share
from twinpod_engine.running.sampler import Sampler
from twinpod_engine.running.step_buffer import StepSize
from twinpod_engine.running.verifier import REJECTED, Verifier
from twinpod_engine.scheduling.plan import Drafts, Masks, Plan, StepResult


class Drafter(Protocol):
    def draft(self, plan: Plan, /) -> None:
        """Put the plan's drafts after their rows' tokens, on the device. It sees every plan."""

    def observe(self, plan: Plan, /) -> None:
        """Learn from a step whose draws are queued and verified."""
        return


@dataclass(frozen=True, slots=True)
class Pass:
    """A plan whose forward pass is queued. Its states last until the next one is."""

    plan: Plan
    sampled_rows: list[int]  # one for each draw
    share: Share | None
    spans: list[Span]
    outputs: NDArray[np.int64]  # the tokens of `states`: the sampled, the pooled, then the scored
    states: Tensor
    drafts: DraftDownload | None


@dataclass(frozen=True, slots=True)
class Step:
    """A plan on its way through the device. Its tensors are on the host, and still being filled."""

    plan: Plan
    tokens: tuple[Sequence[int], Tensor] | None  # the rows that were sampled, and their tokens
    vectors: tuple[Pooler, Share, Tensor] | None
    scores: Scores | None
    wait_for_device: Callable[[], float] | None  # gives `StepResult.age`

    @property
    def is_synchronous(self) -> bool:
        return self.wait_for_device is None

    def wait(self) -> StepResult:
        """Here the host waits for the GPU; and elsewhere only for drafts that a grammar checks."""
        age = self.wait_for_device() if self.wait_for_device else 0
        tokens, embeddings = self._tokens_by_row(), {}
        if self.vectors is not None:
            pooler, share, vectors = self.vectors
            embeddings = pooler.finish(vectors, share)
        of_prompts, of_replies = self.scores.read() if self.scores else ((), {})
        return StepResult(tokens, embeddings, of_prompts, of_replies, age)

    def _tokens_by_row(self) -> dict[int, list[int]]:
        if self.tokens is None:
            return {}
        rows, sampled = self.tokens
        if not self.plan.draft_count:
            return dict(zip(rows, sampled[:, None].tolist(), strict=True))
        tokens: dict[int, list[int]] = {}
        for row, token in zip(rows, sampled.tolist(), strict=True):
            if token != REJECTED:
                tokens.setdefault(row, []).append(token)
        return tokens


class Runner:
    def __init__(
        self,
        forward: Forward,
        pooling: Pooling,
        drafter: Drafter | None = None,
        encoder: EncoderRunner | None = None,
        most_draws: int = 0,
    ) -> None:
        """With a drafter, `most_draws` is the scheduler's bound on a step's."""
        model, sequences = forward.model, forward.sequences
        self.forward = forward
        self._drafter, self._encoder = drafter, encoder
        self._clock = DeviceClock()
        self._pooler = Pooler(pooling, sequences.spare_row, model)
        verifier = Verifier(sequences, most_draws) if drafter else None
        self.most_draws = (verifier or sequences).most_draws
        self._sampler = self._scorer = None
        if isinstance(model, GenerativeModel) and model.generates:
            self._sampler = Sampler(model, sequences, verifier)
            self._scorer = Scorer(model, sequences)

    @torch.inference_mode()
    def launch(self, plan: Plan) -> Pass:
        self._propose(plan)
        return self._forward(plan, None)

    @torch.inference_mode()
    def propose(self, plan: Plan) -> None:
        self._propose(plan)

    def _propose(self, plan: Plan) -> None:
        self.forward.sequences.update(plan)
        self.forward.cache.update(plan.page_grants, plan.states)
        if plan.admissions:
            self._admit(plan)
        if self._encoder and plan.encoder_plan:
            self._encoder.run(plan.encoder_plan)
        if self._drafter:
            self._drafter.draft(plan)

    @torch.inference_mode()
    def verify(self, plan: Plan, forced: Drafts) -> Pass:
        overwrite_drafts(self.forward.sequences, forced)
        return self._forward(plan, DraftDownload(self.forward.sequences, plan))

    def wait_for_drafts(self, forward: Pass) -> Drafts:
        assert forward.drafts is not None
        return forward.drafts.wait()

    def _forward(self, plan: Plan, drafts: DraftDownload | None) -> Pass:
        sampled_rows, outputs = _draws(plan)
        if share := self._pooler.share(plan):
            outputs = np.concat((outputs, share.tokens))
        if spans := self._scorer.spans(plan) if self._scorer else []:
            outputs = np.concat((outputs, np.setdiff1d(sources(spans), outputs)))
        states = self.forward.run(plan, outputs)
        return Pass(plan, sampled_rows, share, spans, outputs, states, drafts)

    @torch.inference_mode()
    def finish(self, forward: Pass, masks: Masks | None) -> Step:
        plan, states, rows = forward.plan, forward.states, forward.sampled_rows
        sampled, tokens, vectors, scores, count = None, None, None, None, len(rows)
        drafted = DraftStates(self.forward, plan) if plan.states and plan.draft_count else None
        if self._sampler and rows:
            sampled = self._sampler.sample(states[:count], rows, max(plan.lengths), masks)[:count]
            tokens = rows, download(sampled)
        if drafted:
            drafted.keep_accepted()
        if share := forward.share:
            pooled = self._pooler.pool(states[count : count + len(share.tokens)], share)
            vectors = self._pooler, share, download(pooled)
        if self._scorer and forward.spans:
            order = forward.outputs.argsort()
            picks = order[forward.outputs.searchsorted(sources(forward.spans), sorter=order)]
            scores = self._scorer.score(states, picks, forward.spans, sampled)
        wait = partial(self._clock.wait, self._clock.mark()) if states.is_cuda else None
        if self._drafter:
            self._drafter.observe(plan)
        return Step(plan, tokens, vectors, scores, wait)

    @torch.inference_mode()
    def copy(self, copies: Copies) -> None:
        self.forward.cache.host.copy(copies)

    @property
    def copy_progress(self) -> CopyProgress:
        return self.forward.cache.host.progress

    @torch.inference_mode()
    def dummy_run(self, sizes: Sequence[StepSize]) -> None:
        """Launch every kernel that steps of these sizes could, and change nothing."""
        for size in sizes:
            states = self.forward.dummy_run(size)
            if self._sampler:
                self._sampler.dummy_run(states)
        if self._scorer:
            self._scorer.dummy_run()
        if self._drafter and self.forward.cache.state_caches:
            nowhere = self.forward.sequences.lengths.new_zeros(1)
            copy_states(self.forward, nowhere, nowhere)

    @torch.inference_mode()
    def capture(self, sizes: Sequence[StepSize]) -> None:
        """From now on, replay CUDA graphs for the steps that these sizes hold."""
        self.forward.capture(sizes)
        if self._sampler:
            self._sampler.capture([size.tokens for size in sizes if size.outputs is None])

    def _admit(self, plan: Plan) -> None:
        for admission in plan.admissions:
            self._pooler.admit(admission)
            if self._scorer:
                self._scorer.admit(admission)
            if self._sampler and isinstance(admission.task, Generation):
                self._sampler.admit(admission, admission.task)
        if self._sampler:
            self._sampler.flush()


def _draws(plan: Plan) -> tuple[list[int], NDArray[np.int64]]:
    """Give each draw's row, and the place in the step of the token that it follows."""
    if not plan.draft_count:
        if sum(plan.counts) == len(plan.rows) and all(plan.yields):  # as in most steps
            return list(plan.rows), np.arange(len(plan.rows))
        rows = list(compress(plan.rows, plan.yields))
        ends = compress(accumulate(plan.counts), plan.yields)
        return rows, np.fromiter(ends, np.int64, len(rows)) - 1
    entries = zip(plan.yields, accumulate(plan.counts), strict=True)
    places = [place for count, end in entries for place in range(end - count, end)]
    return np.repeat(plan.rows, plan.yields).tolist(), np.array(places, np.int64)
