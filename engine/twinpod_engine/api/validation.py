"""Validates a submission, so that a bad one cannot fail the batch. Both pods run these checks."""

from array import array
from collections.abc import Collection
from itertools import chain

import numpy as np

from twinpod_engine.api.errors import FieldError, TooLongError, UnknownIdError
from twinpod_engine.api.report import Capabilities
from twinpod_engine.api.submission import Embedding, Generation, Sampling, Submission
from twinpod_engine.api.virtual_tokens import virtual_token_count

MAX_STOP_IDS = 256
MAX_LOGIT_BIAS_ENTRIES = 1024
MAX_BAD_WORD_TOKENS = 2048  # in all of a request's words
MAX_SUPPRESSED_IDS = 512  # those of the first token too
MAX_NGRAM_SIZE = 32
MAX_CACHE_SALT_LENGTH = 1024
MAX_ALTERNATIVES = 20
MAX_GRAMMAR_LENGTH = 2**20
MAX_IMAGES = 32


def validate(submission: Submission, capabilities: Capabilities) -> None:
    """Raise FieldError unless the engine can run the submission."""
    length = len(submission.prompt)
    if length == 0:
        raise FieldError("prompt", "has no tokens")
    if length > (longest := capabilities.encoder_length or capabilities.context_length):
        raise TooLongError("prompt", f"has {length} tokens; {context_limit(longest)}")
    check_ids("prompt", submission.prompt, capabilities.vocabulary_size)
    _check_size("cache_salt", len(submission.cache_salt), "characters", MAX_CACHE_SALT_LENGTH)
    _check_images(submission, capabilities)
    match submission.task:
        case Generation() as generation:
            if generation.sampling.no_repeat_ngram_size and virtual_token_count(submission.adapter):
                raise FieldError("sampling.no_repeat_ngram_size", "is not for a prompt adapter")
            _check_decoder_prompt(generation, capabilities)
            _check_generation(generation, len(generation.decoder_prompt) or length, capabilities)
        case Embedding() if capabilities.encoder_length:
            raise FieldError("model", "is an encoder-decoder; it cannot embed")
        case Embedding(dimensions=dimensions, second_segment=second_segment) as task:
            if dimensions is not None:
                _check_range("dimensions", dimensions, 1, capabilities.embedding_size)
            if second_segment is not None:
                _check_range("second_segment", second_segment, 0, length)
            _check_range("instruction_length", task.instruction_length, 0, length - 1)


def context_limit(length: int) -> str:
    """The limit in OpenAI's wording, by which LangChain and LiteLLM recognize an overflow."""
    return f"this model's maximum context length is {length} tokens"


def check_ids(field: str, ids: Collection[int], vocabulary_size: int) -> None:
    if isinstance(ids, array) and len(ids) > 512:  # A prompt is checked for each of its choices.
        ids = (np.min(ids), np.max(ids))
    for extreme in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= extreme < vocabulary_size:
            raise UnknownIdError(
                field, f"holds the id {extreme}; ids run from 0 to {vocabulary_size - 1}"
            )


def _check_images(submission: Submission, capabilities: Capabilities) -> None:
    kinds = {span.kind for span in submission.images}
    if "audio" in kinds and not capabilities.takes_audio:
        raise FieldError("model", "takes no audio")
    if kinds - {"audio"} and not capabilities.takes_images:
        raise FieldError("model", "takes no images")
    _check_size("images", len(submission.images), "images", MAX_IMAGES)
    end = 0
    for index, span in enumerate(submission.images):
        is_sound = all(0 <= size < 2**31 for size in span[3:])
        if not (is_sound and end <= span.start < span.end <= len(submission.prompt)):
            raise FieldError(f"images[{index}]", "is out of order, or out of range")
        end = span.end
    is_one_span = [span.length for span in submission.images] == [len(submission.prompt)]
    if capabilities.encoder_length and capabilities.takes_audio and not is_one_span:
        raise FieldError("prompt", "must be one piece of audio and nothing else, for this model")


def _check_decoder_prompt(task: Generation, capabilities: Capabilities) -> None:
    if not capabilities.encoder_length:
        if task.decoder_prompt:
            raise FieldError("decoder_prompt", "is only for an encoder-decoder")
        return
    if not task.decoder_prompt:
        raise FieldError("decoder_prompt", "has no tokens")
    if (length := len(task.decoder_prompt)) > capabilities.context_length:
        limit = context_limit(capabilities.context_length)
        raise TooLongError("decoder_prompt", f"has {length} tokens; {limit}")
    check_ids("decoder_prompt", task.decoder_prompt, capabilities.vocabulary_size)
    if task.prompt_logprobs is not None:
        raise FieldError("prompt_logprobs", "do not exist for a prompt that an encoder reads")


def _check_generation(task: Generation, prompt_length: int, capabilities: Capabilities) -> None:
    if not capabilities.generates:
        raise FieldError("model", "is an encoder; it cannot generate")
    room = capabilities.context_length - prompt_length
    if task.max_tokens > room:
        raise TooLongError(
            "max_tokens",
            f"is {task.max_tokens}, but a prompt of {prompt_length} tokens leaves {room}; "
            f"{context_limit(capabilities.context_length)}",
        )
    _check_range("max_tokens", task.max_tokens, 0, room)
    _check_range("min_tokens", task.min_tokens, 0, task.max_tokens)
    _check_size("generated_ids", len(task.generated), "ids", task.max_tokens)
    check_ids("generated_ids", task.generated, capabilities.vocabulary_size)
    _check_size("stop_token_ids", len(task.stop_ids), "ids", MAX_STOP_IDS)
    check_ids("stop_token_ids", task.stop_ids, capabilities.vocabulary_size)
    _check_size("bad_words", sum(map(len, task.bad_words)), "tokens", MAX_BAD_WORD_TOKENS)
    check_ids("bad_words", list(chain(*task.bad_words)), capabilities.vocabulary_size)
    if not all(task.bad_words):
        raise FieldError("bad_words", "holds a word that has no tokens")
    _check_size(
        "suppressed_ids",
        len(task.suppressed_ids) + len(task.first_suppressed_ids),
        "ids",
        MAX_SUPPRESSED_IDS,
    )
    suppressed = [*task.suppressed_ids, *task.first_suppressed_ids]
    check_ids("suppressed_ids", suppressed, capabilities.vocabulary_size)
    if task.timestamps is not None:
        first_id, most_initial = task.timestamps
        _check_range("timestamps.first_id", first_id, 1, capabilities.vocabulary_size - 1)
        _check_range("timestamps.most_initial", most_initial, 0, 2**31 - 1)
    check_sampling(task.sampling, capabilities.vocabulary_size)
    for field, count in (("logprobs", task.logprobs), ("prompt_logprobs", task.prompt_logprobs)):
        _check_range(field, count or 0, 0, min(MAX_ALTERNATIVES, capabilities.vocabulary_size))
    if task.grammar is not None:
        _check_size("grammar", len(task.grammar), "characters", MAX_GRAMMAR_LENGTH)
        if task.min_tokens:
            raise FieldError("min_tokens", "cannot be met where a grammar ends sooner")


def check_sampling(sampling: Sampling, vocabulary_size: int) -> None:
    _check_range("sampling.temperature", sampling.temperature, 0, 100)
    _check_range("sampling.top_k", sampling.top_k, -1, 2**31 - 1)
    _check_range("sampling.top_p", sampling.top_p, 0, 1)
    _check_range("sampling.min_p", sampling.min_p, 0, 1)
    _check_range("sampling.repetition_penalty", sampling.repetition_penalty, 0.01, 100)
    _check_range("sampling.presence_penalty", sampling.presence_penalty, -2, 2)
    _check_range("sampling.frequency_penalty", sampling.frequency_penalty, -2, 2)
    _check_range("sampling.no_repeat_ngram_size", sampling.no_repeat_ngram_size, 0, MAX_NGRAM_SIZE)
    bias = sampling.logit_bias
    _check_size("sampling.logit_bias", len(bias), "entries", MAX_LOGIT_BIAS_ENTRIES)
    check_ids("sampling.logit_bias", bias.keys(), vocabulary_size)
    for token, value in bias.items():
        _check_range(f"sampling.logit_bias[{token}]", value, -100, 100)


def _check_range(field: str, value: float, lowest: float, highest: float) -> None:
    if not lowest <= value <= highest:  # NaN fails too
        raise FieldError(field, f"is {value}; it must be from {lowest} to {highest}")


def _check_size(field: str, size: int, unit: str, limit: int) -> None:
    if size > limit:
        raise FieldError(field, f"has {size} {unit}; the limit is {limit}")
