"""Prompts to ids and ids to text, with each failure blamed on a field of the request."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from twinpod_engine.errors import InvalidSubmissionError
from twinpod_engine.validation import check_ids
from twinpod_services.errors import invalid
from twinpod_services.tokenizer_pod.limits import check_id_count, check_prompt_size
from twinpod_services.tokenizer_pod.offloading import run_sized, work_for
from twinpod_services.tokenizer_pod.served_model import ServedModel
from twinpod_tokenizers.detokenizer import detokenize as detokenize_whole
from twinpod_tokenizers.errors import InvalidPromptError
from twinpod_tokenizers.prompts import Prompt, TextPrompt
from twinpod_tokenizers.tokenizer import TextRange, Tokenizer


@contextmanager
def blaming(prompt_field: str) -> Iterator[None]:
    """Turn what tokenizers and validation raise into a CallError that names the request's field."""
    try:
        yield
    except InvalidPromptError as error:
        raise invalid(f"{prompt_field}.{error.field}".strip("."), error.reason) from error
    except InvalidSubmissionError as error:
        field = prompt_field if error.field == "prompt" else error.field
        raise invalid(field, error.reason) from error


def encode_for_context(tokenizer: Tokenizer, prompt: Prompt, context_length: int) -> list[int]:
    """Refuse a prompt that is too long from its length or its head, without encoding it all."""

    def check(least: int) -> None:
        if least > context_length:
            raise InvalidSubmissionError(
                "prompt", f"has at least {least} tokens; the context length is {context_length}"
            )

    if work_for(prompt) > context_length:  # The bound costs a chat a second layout.
        check(tokenizer.least_token_count(prompt))
    ids = tokenizer.encode_truncated(prompt, context_length + 1)
    check(len(ids))
    return ids


async def tokenize(tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    check_prompt_size("prompt", prompt)
    with blaming("prompt"):
        return await run_sized(work_for(prompt), lambda: tokenizer.encode(prompt))


async def tokenize_with_offsets(
    tokenizer: Tokenizer, prompt: Prompt
) -> tuple[list[int], list[TextRange]]:
    if not isinstance(prompt, TextPrompt):
        raise invalid("return_offsets", "needs a text prompt")
    check_prompt_size("prompt", prompt)
    with blaming("prompt"):
        return await run_sized(work_for(prompt), lambda: tokenizer.encode_with_offsets(prompt))


async def detokenize(
    model: ServedModel, token_ids: Sequence[int], *, skip_special_tokens: bool
) -> str:
    check_id_count("token_ids", token_ids)
    vocabulary = model.tokenizer.vocabulary
    # A model can generate ids past its tokenizer's last, which have no text.
    size = max(vocabulary.size, model.capabilities().vocabulary_size if model.links else 0)

    def decode() -> str:
        check_ids("token_ids", token_ids, size)
        return detokenize_whole(vocabulary, token_ids, skip_special_tokens)

    with blaming("token_ids"):
        return await run_sized(len(token_ids), decode)
