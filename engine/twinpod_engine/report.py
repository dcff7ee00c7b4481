"""What an engine says of itself and of its requests."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto


@dataclass(frozen=True, slots=True, kw_only=True)
class Capabilities:
    """What a submission must stay within."""

    context_length: int
    vocabulary_size: int
    embedding_size: int
    generates: bool


class Outcome(Enum):
    STOP = auto()
    LENGTH = auto()
    EMBEDDED = auto()
    CANCELLED = auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class Ending:
    """The last word on a submission."""

    id: int
    outcome: Outcome
    cached_token_count: int
    queue_seconds: float
    prefill_seconds: float
    decode_seconds: float
    embedding: Sequence[float] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Load:
    running_count: int
    waiting_count: int
    used_page_count: int
    page_count: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """What one step yielded. A request's last tokens come in the same report as its ending."""

    tokens: Sequence[tuple[int, Sequence[int]]]  # a submission's id, and one or more new tokens
    endings: Sequence[Ending]
    load: Load
