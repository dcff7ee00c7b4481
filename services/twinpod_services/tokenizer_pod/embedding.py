"""Answers an Embed call: one submission for each input, and one reply when all have ended."""

from collections.abc import Sequence

from twinpod_engine.report import Capabilities
from twinpod_engine.submission import Embedding, Submission
from twinpod_engine.validation import validate
from twinpod_services.errors import invalid
from twinpod_services.tokenizer_pod.calls import EmbedCall, Embeddings, Summary
from twinpod_services.tokenizer_pod.endings import Endings
from twinpod_services.tokenizer_pod.images import Encoded
from twinpod_services.tokenizer_pod.limits import (
    check_fits_queue,
    check_input_count,
    check_prompt_size,
    check_reply_size,
)
from twinpod_services.tokenizer_pod.link import new_submission_id
from twinpod_services.tokenizer_pod.offloading import run_sized, work_for
from twinpod_services.tokenizer_pod.passage import Passage, Route
from twinpod_services.tokenizer_pod.routing import affinity
from twinpod_services.tokenizer_pod.served_model import ServedModel
from twinpod_services.tokenizer_pod.tickets import Ticket
from twinpod_services.tokenizer_pod.tokenization import (
    blaming,
    encode_for_context,
    images_for_context,
)
from twinpod_tokenizers.images.processor import PreparedImage

_BYTES_A_VALUE = 4
_FRAMING_BYTES_A_VECTOR = 16


async def embed(model: ServedModel, call: EmbedCall, ticket: Ticket) -> Embeddings:
    check_input_count(len(call.inputs))
    capabilities = model.capabilities()
    if capabilities.reranks:
        raise invalid("model", "is a cross-encoder; it reranks, and cannot embed")
    check_fits_queue("inputs", len(call.inputs), capabilities.queue_limit)
    parts = [image for prompt in call.inputs for image in prompt.images]
    most_tokens = capabilities.context_length * len(call.inputs)
    images = await images_for_context(model, ticket, "inputs", parts, most_tokens)
    submissions = await run_sized(
        sum(map(work_for, call.inputs)), lambda: _submissions(model, call, images, capabilities)
    )
    vector_bytes = _BYTES_A_VALUE * (call.dimensions or capabilities.embedding_size)
    check_reply_size("inputs", len(submissions) * (vector_bytes + _FRAMING_BYTES_A_VECTOR))
    route = Route(model, ticket, {image.digest: image.views for image in images})
    # Only an image is worth going back to an engine for.
    keys = [
        affinity(p, s) if s.images else None for p, s in zip(call.inputs, submissions, strict=True)
    ]
    return await embed_all(route, submissions, keys)


async def embed_all(
    route: Route, submissions: Sequence[Submission], affinities: Sequence[bytes | None]
) -> Embeddings:
    batch, passages = Endings(len(submissions)), []
    try:
        for submission, key in zip(submissions, affinities, strict=True):
            link = route.first_link(key)
            passages.append(Passage(route, submission, key, batch))
            passages[-1].start(link)
        ended = await batch.wait()
    finally:
        for passage in passages:
            passage.cancel()

    ticket, endings = route.ticket, [ended[submission.id] for submission in submissions]
    ticket.prompt_tokens = sum(len(submission.prompt) for submission in submissions)
    ticket.cached_tokens = sum(ending.cached_token_count for ending in endings)
    summary = Summary.of(
        ticket.id, endings, prompt=ticket.prompt_tokens, cached=ticket.cached_tokens, completion=0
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
                adapter=model.adapter,
            )
            validate(submission, capabilities)
        submissions.append(submission)
    return submissions
