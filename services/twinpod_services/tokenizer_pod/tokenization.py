"""Prompts to ids and ids to text, without holding up the streams that share the event loop."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from twinpod_engine.errors import InvalidSubmissionError
from twinpod_engine.validation import check_ids
from twinpod_services.errors import invalid
from twinpod_services.tokenizer_pod.served_model import ServedModel
from twinpod_tokenizers.detokenizer import detokenize as detokenize_whole
from twinpod_tokenizers.errors import InvalidPromptError
from twinpod_tokenizers.prompts import (
    ChatPrompt,
    FillInMiddlePrompt,
    Prompt,
    TextPrompt,
    TokensPrompt,
)
from twinpod_tokenizers.tokenizer import TextRange, Tokenizer

Result = TypeVar("Result")

# Work is measured in characters of plain text. This much takes about a millisecond.
_MOST_INLINE_WORK = 4096
# What a prompt or a message costs, however short.
_FIXED_WORK = 128


async def run_sized(work: int, function: Callable[[], Result]) -> Result:
    """Small jobs run in place, since the hop to a thread would cost more than it spares others."""
    return function() if work <= _MOST_INLINE_WORK else await asyncio.to_thread(function)


def work_for(prompt: Prompt) -> int:
    match prompt:
        case TextPrompt(text=text):
            return _FIXED_WORK + len(text)
        case TokensPrompt(ids=ids):
            return _FIXED_WORK + len(ids) // 4
        case FillInMiddlePrompt(prefix=prefix, suffix=suffix):
            return _FIXED_WORK + len(prefix) + len(suffix)
        case ChatPrompt(messages=messages):
            texts = (part.text for message in messages for part in message.content)
            return _FIXED_WORK * len(messages) + sum(map(len, texts))


@contextmanager
def blaming(prompt_field: str) -> Iterator[None]:
    """Turn what tokenizers and validation raise into a CallError that names the request's field."""
    try:
        yield
    except InvalidPromptError as error:
        raise invalid(f"{prompt_field}.{error.field}".rstrip("."), error.reason) from error
    except InvalidSubmissionError as error:
        field = prompt_field if error.field == "prompt" else error.field
        raise invalid(field, error.reason) from error


def encode_for_context(tokenizer: Tokenizer, prompt: Prompt, context_length: int) -> list[int]:
    """Refuse a prompt that is plainly too long before spending seconds on it."""
    if (least := tokenizer.least_token_count(prompt)) > context_length:
        raise InvalidSubmissionError(
            "prompt", f"has at least {least} tokens; the context length is {context_length}"
        )
    return tokenizer.encode(prompt)


async def tokenize(tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    with blaming("prompt"):
        return await run_sized(work_for(prompt), lambda: tokenizer.encode(prompt))


async def tokenize_with_offsets(
    tokenizer: Tokenizer, prompt: Prompt
) -> tuple[list[int], list[TextRange]]:
    if not isinstance(prompt, TextPrompt):
        raise invalid("return_offsets", "needs a text prompt")
    with blaming("prompt"):
        return await run_sized(work_for(prompt), lambda: tokenizer.encode_with_offsets(prompt))


async def detokenize(
    model: ServedModel, token_ids: Sequence[int], *, skip_special_tokens: bool
) -> str:
    vocabulary = model.tokenizer.vocabulary
    # A model can generate ids past its tokenizer's last, which have no text.
    size = max(vocabulary.size, model.capabilities().vocabulary_size if model.links else 0)

    def decode() -> str:
        check_ids("token_ids", token_ids, size)
        return detokenize_whole(vocabulary, token_ids, skip_special_tokens)

    with blaming("token_ids"):
        return await run_sized(len(token_ids), decode)
