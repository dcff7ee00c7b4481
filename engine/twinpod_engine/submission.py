"""What an engine is asked to do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """How tokens are drawn. Each default leaves the model's distribution as it is."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class Generation:
    """Continue the prompt. `generated` is the reply so far, and counts towards both bounds."""

    max_tokens: int
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    sampling: Sampling = Sampling()
    choice: int = 0
    generated: Sequence[int] = ()
    grammar: str | None = None  # in llguidance's dialect of Lark
    # How many of the likeliest tokens to report beside each token. None reports nothing.
    logprobs: int | None = None
    prompt_logprobs: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Embedding:
    """Embed the prompt. None takes the checkpoint's own setting."""

    dimensions: int | None = None
    normalize: bool | None = None
    second_segment: int | None = None  # in a pair of texts, the position where the second begins


@dataclass(frozen=True, slots=True, kw_only=True)
class Submission:
    """One choice or one embedding. An id is never used twice: its steps can outlive its ending."""

    id: int
    prompt: Sequence[int]
    task: Generation | Embedding
    cache_salt: str = ""
