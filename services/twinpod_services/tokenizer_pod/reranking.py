"""Answers a Rerank call: a cross-encoder reads the query beside each document."""

from twinpod_engine.report import Capabilities
from twinpod_engine.submission import Embedding, Submission
from twinpod_engine.validation import validate
from twinpod_services.errors import invalid
from twinpod_services.tokenizer_pod.calls import Ranking, RerankCall
from twinpod_services.tokenizer_pod.embedding import embed_all
from twinpod_services.tokenizer_pod.limits import (
    MAX_PROMPT_SIZE,
    check_fits_queue,
    check_input_count,
    check_prompt_size,
)
from twinpod_services.tokenizer_pod.link import new_submission_id
from twinpod_services.tokenizer_pod.offloading import run_sized, work_for
from twinpod_services.tokenizer_pod.passage import Route
from twinpod_services.tokenizer_pod.served_model import ServedModel
from twinpod_services.tokenizer_pod.tickets import Ticket
from twinpod_services.tokenizer_pod.tokenization import blaming
from twinpod_tokenizers.prompts import TextPrompt
from twinpod_tokenizers.tokenizer import Tokenizer


async def rerank(model: ServedModel, call: RerankCall, ticket: Ticket) -> Ranking:
    check_input_count(len(call.documents), "documents")
    if call.top_n is not None and call.top_n < 1:
        raise invalid("top_n", f"is {call.top_n}; it must be at least 1")
    capabilities = model.capabilities()
    if not capabilities.reranks:
        raise invalid("model", "is no cross-encoder; it cannot rerank")
    check_fits_queue("documents", len(call.documents), capabilities.queue_limit)
    work = sum(work_for(TextPrompt(text)) for text in (call.query, *call.documents))
    submissions = await run_sized(work, lambda: _submissions(model.tokenizer, call, capabilities))
    embeddings = await embed_all(Route(model, ticket, {}), submissions, [None] * len(submissions))
    scores = [(index, vector[0]) for index, vector in enumerate(embeddings.vectors)]
    scores.sort(key=lambda entry: -entry[1])
    return Ranking(scores[: call.top_n], embeddings.summary)


def _submissions(
    tokenizer: Tokenizer, call: RerankCall, capabilities: Capabilities
) -> list[Submission]:
    limit = capabilities.context_length

    def encode(field: str, text: str, most: int) -> list[int]:
        prompt = TextPrompt(text, add_special_tokens=False, parse_special_tokens=False)
        check_prompt_size(field, prompt)
        with blaming(field):
            return tokenizer.encode_truncated(prompt, most)

    # To cut a pair, it is enough to know which of the two is longer.
    query = encode("query", call.query, MAX_PROMPT_SIZE if call.truncate else limit + 1)
    submissions = []
    for index, document in enumerate(call.documents):
        field = f"documents[{index}]"
        head = encode(field, document, max(len(query), limit) + 1)
        ids, second = tokenizer.pair(query, head, limit if call.truncate else None)
        if len(ids) > limit:
            reason = f"has at least {len(ids)} tokens with the query; the context length is {limit}"
            raise invalid(field, reason)
        task = Embedding(second_segment=second)
        submissions.append(Submission(id=new_submission_id(), prompt=ids, task=task))
        with blaming(field):
            validate(submissions[-1], capabilities)
    return submissions
