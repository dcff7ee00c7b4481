"""What callers ask and are told, whatever the transport. Fields mean what they do in the protos."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self
from uuid import uuid4

from twinpod_engine.report import Ending, Outcome
from twinpod_tokenizers.prompts import Prompt


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerateCall:
    prompt: Prompt
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    # The fields of `Sampling` that the caller set.
    sampling: Mapping[str, Any] = field(default_factory=dict)
    n: int = 1
    cache_salt: str = ""
    skip_special_tokens: bool = True
    whole_choices: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class EmbedCall:
    inputs: Sequence[Prompt]
    dimensions: int | None = None
    truncate: bool = False
    normalize: bool | None = None
    cache_salt: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Summary:
    """What a finished call used, and where its time went."""

    request_id: str
    prompt_token_count: int
    cached_token_count: int
    completion_token_count: int
    queue_seconds: float
    prefill_seconds: float
    decode_seconds: float

    @classmethod
    def of(cls, endings: Sequence[Ending], *, prompt: int, cached: int, completion: int) -> Self:
        return cls(
            request_id=uuid4().hex,
            prompt_token_count=prompt,
            cached_token_count=cached,
            completion_token_count=completion,
            queue_seconds=max(ending.queue_seconds for ending in endings),
            prefill_seconds=max(ending.prefill_seconds for ending in endings),
            decode_seconds=max(ending.decode_seconds for ending in endings),
        )


@dataclass(frozen=True, slots=True)
class Part:
    """What is new in one choice. Its last part has an outcome, and the call's last a summary."""

    index: int
    text: str
    token_ids: Sequence[int]
    outcome: Outcome | None
    summary: Summary | None


@dataclass(frozen=True, slots=True)
class Embeddings:
    vectors: Sequence[Sequence[float]]
    summary: Summary
