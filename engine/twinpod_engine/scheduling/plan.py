"""What the scheduler tells the runner, and what it hears back. Plain data, with no tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinpod_engine.api.report import Logprobs
from twinpod_engine.api.submission import (
    Adapter,
    Embedding,
    Generation,
    MediaKey,
    MediaSpan,
    Pixels,
)
from twinpod_engine.cache.kv_cache import PageGrant
from twinpod_engine.cache.states import StateTraffic
from twinpod_engine.scheduling.cost import Work


@dataclass(frozen=True, slots=True, kw_only=True)
class Admission:
    """A request takes a row, whether it is new or was preempted."""

    row: int
    tokens: Sequence[int]
    prompt_length: int
    computed: int
    task: Generation | Embedding
    salt: str = ""
    images: Sequence[MediaSpan] = ()
    adapter_slot: int | None = None
    encoder_length: int = 0
    virtual_tokens: Any = None  # a prompt adapter's embeddings for the first tokens, on the host


class Encoding(NamedTuple):
    """An image for the tower, whose features are then kept until they are evicted."""

    key: MediaKey
    span: MediaSpan
    pixels: Pixels


class SharedPrefix(NamedTuple):
    """Adjacent decoding entries of a plan that agree in their first `length` tokens."""

    first: int
    members: int
    length: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """One step. Its columns have an entry for each request, the decoding ones first."""

    admissions: Sequence[Admission]
    page_grants: Sequence[PageGrant]
    ids: Sequence[int]
    rows: Sequence[int]
    counts: Sequence[int]  # the tokens to compute; for a decoding request, one and its drafts
    lengths: Sequence[int]  # an upper bound on the computed tokens after the step
    yields: Sequence[int]  # the most tokens that the step may give
    decode_count: int
    shared_prefixes: Sequence[SharedPrefix]
    states: StateTraffic | None = None  # for a model with recurrent layers
    work: Work = Work(1, 0, 0, 0)  # for the cost model
    draft_count: int = 0  # for each request that may yield more than one token
    evictions: Sequence[MediaKey] = ()
    encodings: Sequence[Encoding] = ()
    adapter_loads: Sequence[tuple[int, Adapter]] = ()  # each with the slot that it takes
    # For an encoder-decoder: the length of each request's input, and the pass over any new inputs.
    encoder_lengths: Sequence[int] = ()
    encoder_plan: "Plan | None" = None

    @property
    def drafted(self) -> dict[int, int]:
        """The `lengths` of the requests that have drafts, by row."""
        entries = zip(self.rows, self.lengths, self.yields, strict=True)
        return {row: length for row, length, yields in entries if yields > 1}


Drafts = Mapping[int, Sequence[int]]  # by row


class Masks(NamedTuple):
    """The tokens that grammars allow in a step."""

    entries: Sequence[int]  # places among the plan's draws, of which each request has its `yields`
    bits: NDArray[np.int32]  # [entries, words] set for an allowed id, from the lowest bit up


class LogprobRun(NamedTuple):
    row: int
    start: int  # the position of the first entry's token
    entries: Sequence[Logprobs]


@dataclass(frozen=True, slots=True)
class StepResult:
    """What a plan gave, by row."""

    tokens: Mapping[int, Sequence[int]]
    embeddings: Mapping[int, Sequence[float]]
    prompt_logprobs: Sequence[LogprobRun] = ()
    # One for each draw, so there can be more than tokens.
    reply_logprobs: Mapping[int, Sequence[Logprobs]] = field(default_factory=dict)
    age: float = 0  # the seconds between the step's end on the device, and this being read
