"""The routes that pool: embeddings, classifying, reranking and scoring."""

import base64
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from twinpod_engine.api.errors import FieldError, UnknownIdError
from twinpod_services.tokenizer_pod.call_context import CallContext
from twinpod_services.tokenizer_pod.calls import EmbedCall, RerankCall, Summary
from twinpod_services.tokenizer_pod.fleet.served_model import ServedModel
from twinpod_services.tokenizer_pod.http.dialect import Json
from twinpod_services.tokenizer_pod.http.openai import bodies, requests
from twinpod_services.tokenizer_pod.offloading import run_sized
from twinpod_services.tokenizer_pod.serving import classification, embedding, reranking

_LANGCHAIN_ADVICE = (
    "LangChain's OpenAIEmbeddings sends the ids of OpenAI's tokenizer, "
    "unless it is given check_embedding_ctx_length=False"
)


async def embed(model: ServedModel, body: bodies.Embeddings, context: CallContext) -> Json:
    """Give a vector for each input."""
    call = replace(
        _inputs_call(body, body.images),
        prompt_name=body.prompt_name,
        dimensions=requests.either(body, "dimensions", "output_dimension"),
        normalize=body.normalize,
    )
    try:
        result = await embedding.embed(model, call, context)
    except UnknownIdError as error:
        raise UnknownIdError(error.field, f"{error.reason}. {_LANGCHAIN_ADVICE}") from None
    write, values_per_work = (_as_base64, 32) if body.encoding_format == "base64" else (list, 4)
    work = sum(map(len, result.vectors)) // values_per_work
    vectors = await run_sized(work, lambda: [write(vector) for vector in result.vectors])
    data = [{"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(vectors)]
    return _reply("embd", model, result.summary) | {"object": "list", "data": data}


async def classify(model: ServedModel, body: bodies.Classify, context: CallContext) -> Json:
    """Give each input's likeliest label, and a score for every label."""
    result = await classification.classify(model, _inputs_call(body, ()), context)
    data = [
        {"index": index, "label": label, "probs": list(scores), "num_classes": len(scores)}
        for index, (label, scores) in enumerate(result.results)
    ]
    return _reply("classify", model, result.summary) | _dated_list(data)


async def rerank(model: ServedModel, body: bodies.Rerank, context: CallContext) -> Json:
    """Rank documents for a query, best first."""
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    call = replace(_pairs_call(body, body.query, texts), top_n=body.top_n)
    ranking = await reranking.rerank(model, call, context)
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index, score in ranking.scores
    ]
    meta = {"tokens": {"input_tokens": ranking.summary.prompt_token_count}}  # Cohere's usage
    return _reply("rerank", model, ranking.summary) | {"results": results, "meta": meta}


async def score(model: ServedModel, body: bodies.Score, context: CallContext) -> Json:
    """Score pairs of texts with a cross-encoder, in the order given."""
    queries, documents = _texts(body, "queries", "text_1"), _texts(body, "documents", "text_2")
    if len(queries) not in (1, len(documents)):
        reason = f"has {len(queries)} texts; it must have one, or one for each of {len(documents)}"
        raise FieldError("query", reason)
    call = _pairs_call(body, queries[0] if len(queries) == 1 else queries, documents)
    ranking = await reranking.rerank(model, call, context)
    data = [{"index": i, "object": "score", "score": value} for i, value in sorted(ranking.scores)]
    return _reply("score", model, ranking.summary) | _dated_list(data)


def _texts(body: bodies.Score, name: str, synonym: str) -> list[str]:
    if (given := requests.either(body, name, synonym)) is None:
        raise FieldError(name, "is required")
    return [given] if isinstance(given, str) else given


def _inputs_call(body: bodies.WithInputs, images: Sequence[str]) -> EmbedCall:
    return EmbedCall(
        inputs=requests.prompts(body.input, "input", images, body.add_special_tokens),
        truncate=body.truncate,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
        cache_salt=body.cache_salt,
        priority=body.priority,
    )


def _pairs_call(body: bodies.WithPairs, query: str | list[str], documents: list[str]) -> RerankCall:
    return RerankCall(
        query=query,
        documents=documents,
        prompt_name=body.prompt_name,
        instruction=body.instruction,
        truncate=body.truncate,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
        max_tokens_per_doc=body.max_tokens_per_doc,
        cache_salt=body.cache_salt,
        priority=body.priority,
    )


def _as_base64(vector: Sequence[float]) -> str:
    return base64.b64encode(np.array(vector, "<f4").tobytes()).decode()


def _reply(kind: str, model: ServedModel, summary: Summary) -> Json:
    usage = dict.fromkeys(["prompt_tokens", "total_tokens"], summary.prompt_token_count)
    return {"id": f"{kind}-{summary.request_id}", "model": model.name, "usage": usage}


def _dated_list(data: list[Json]) -> Json:
    return {"object": "list", "created": int(time.time()), "data": data}
