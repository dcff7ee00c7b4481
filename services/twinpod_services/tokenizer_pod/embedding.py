"""Answers an Embed call: one submission for each input, and one reply when all have ended."""

import asyncio
from collections.abc import Mapping, Sequence

from twinpod_engine.report import Capabilities, Ending, Logprobs
from twinpod_engine.submission import Embedding, Pixels, Submission
from twinpod_engine.validation import validate
from twinpod_services.errors import CallError, invalid
from twinpod_services.tokenizer_pod.calls import EmbedCall, Embeddings, Summary
from twinpod_services.tokenizer_pod.images import Encoded
from twinpod_services.tokenizer_pod.limits import (
    check_input_count,
    check_prompt_size,
    check_reply_size,
)
from twinpod_services.tokenizer_pod.link import Link, new_submission_id
from twinpod_services.tokenizer_pod.offloading import run_sized, work_for
from twinpod_services.tokenizer_pod.served_model import ServedModel
from twinpod_services.tokenizer_pod.tokenization import (
    blaming,
    encode_for_context,
    images_for_context,
)
from twinpod_tokenizers.images.processor import PreparedImage

_BYTES_A_VALUE = 4
_FRAMING_BYTES_A_VECTOR = 16


async def embed(model: ServedModel, call: EmbedCall) -> Embeddings:
    check_input_count(len(call.inputs))
    capabilities = model.capabilities()
    if capabilities.reranks:
        raise invalid("model", "is a cross-encoder; it reranks, and cannot embed")
    parts = [image for prompt in call.inputs for image in prompt.images]
    most_tokens = capabilities.context_length * len(call.inputs)
    images = await images_for_context(model, "inputs", parts, most_tokens)
    submissions = await run_sized(
        sum(map(work_for, call.inputs)), lambda: _submissions(model, call, images, capabilities)
    )
    vector_bytes = _BYTES_A_VALUE * (call.dimensions or capabilities.embedding_size)
    check_reply_size("inputs", len(submissions) * (vector_bytes + _FRAMING_BYTES_A_VECTOR))
    return await embed_all(model, submissions, {image.digest: image.views for image in images})


async def embed_all(
    model: ServedModel, submissions: Sequence[Submission], pixels: Mapping[str, Pixels]
) -> Embeddings:
    batch = _Batch(len(submissions))
    links: dict[int, Link] = {}
    try:
        for submission in submissions:
            links[submission.id] = link = model.choose_link()
            link.submit(submission, batch, pixels)
        await batch.settled.wait()
    finally:
        for id, link in links.items():
            link.cancel(id)
    if batch.failure is not None:
        raise batch.failure

    endings = [batch.endings[submission.id] for submission in submissions]
    summary = Summary.of(
        endings,
        prompt=sum(len(submission.prompt) for submission in submissions),
        cached=sum(ending.cached_token_count for ending in endings),
        completion=0,
    )
    return Embeddings([ending.embedding for ending in endings], summary)


def _submissions(
    model: ServedModel, call: EmbedCall, images: Sequence[PreparedImage], capabilities: Capabilities
) -> list[Submission]:
    task = Embedding(dimensions=call.dimensions, normalize=call.normalize)
    submissions, remaining, length = [], iter(images), capabilities.context_length
    for index, prompt in enumerate(call.inputs):
        field = f"inputs[{index}]"
        check_prompt_size(field, prompt)
        with blaming(field):
            if call.truncate and not prompt.images:
                encoded = Encoded(model.tokenizer.encode_truncated(prompt, length))
            else:
                own = [next(remaining) for _ in prompt.images]
                encoded = encode_for_context(model, prompt, own, length)
            submission = Submission(
                id=new_submission_id(),
                prompt=encoded.ids,
                task=task,
                cache_salt=call.cache_salt,
                images=encoded.spans,
            )
            validate(submission, capabilities)
        submissions.append(submission)
    return submissions


class _Batch:
    """Receives every input's ending. It is settled by the last, or by the first failure."""

    def __init__(self, size: int) -> None:
        self.endings: dict[int, Ending] = {}
        self.failure: CallError | None = None
        self.settled = asyncio.Event()
        self._size = size

    def take_logprobs(self, logprobs: Sequence[Logprobs]) -> None:
        raise AssertionError("an embedding has no logprobs")

    def take_tokens(self, token_ids: Sequence[int]) -> None:
        raise AssertionError("an embedding yields no tokens")

    def end(self, ending: Ending | CallError) -> None:
        if isinstance(ending, Ending):
            self.endings[ending.id] = ending
        else:
            self.failure = self.failure or ending
        if self.failure is not None or len(self.endings) == self._size:
            self.settled.set()
