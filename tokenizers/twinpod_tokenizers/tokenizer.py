"""Prompts to ids: the rules that hold for every kind of tokenizer."""

from abc import ABC, abstractmethod
from typing import Literal

from twinpod_tokenizers.prompts import (
    Prompt,
    TextPrompt,
)
from twinpod_tokenizers.vocabulary import Vocabulary

TokenizerKind = Literal["tekken", "sentencepiece", "huggingface"]
TextRange = tuple[int, int]


class Tokenizer(ABC):
    """Holds no state between calls, so threads may share one. Raises `InvalidPromptError`."""

    kind: TokenizerKind
    vocabulary: Vocabulary
    takes_chat: bool
    takes_fill_in_middle: bool

    @abstractmethod
    def encode(self, prompt: Prompt) -> list[int]:
        """The ids that the model reads."""

    @abstractmethod
    def encode_with_offsets(self, prompt: TextPrompt) -> tuple[list[int], list[TextRange]]:
        """The ids, and the code points that each covers."""

    @abstractmethod
    def encode_truncated(self, prompt: Prompt, limit: int) -> list[int]:
        """At most `limit` ids. A text loses its end but keeps the special tokens around it."""

    @abstractmethod
    def least_token_count(self, prompt: Prompt) -> int:
        """A lower bound on the number of ids, far cheaper than encoding."""
