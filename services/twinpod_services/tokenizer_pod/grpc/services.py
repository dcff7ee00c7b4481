"""The public gRPC services: each admits a call, finds its model, and writes the answer."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, cast

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc_status import rpc_status

from twinpod.transport import Metadata
from twinpod.v1.adapter_pb2 import (
    LoadAdapterRequest,
    LoadAdapterResponse,
    UnloadAdapterRequest,
    UnloadAdapterResponse,
)
from twinpod.v1.cache_pb2 import ResetPrefixCacheRequest, ResetPrefixCacheResponse
from twinpod.v1.embed_pb2 import (
    ClassifyRequest,
    ClassifyResponse,
    EmbedRequest,
    EmbedResponse,
    RerankRequest,
    RerankResponse,
)
from twinpod.v1.generate_pb2 import GenerateRequest
from twinpod.v1.model_pb2 import ListModelsRequest, ListModelsResponse
from twinpod.v1.tokenize_pb2 import (
    DetokenizeRequest,
    DetokenizeResponse,
    TokenizeRequest,
    TokenizeResponse,
)
from twinpod_services.errors import CallError
from twinpod_services.runtime.grpc_reading import Context, MessageReader, parse
from twinpod_services.tokenizer_pod.call_context import CallContext, request_id
from twinpod_services.tokenizer_pod.fleet.catalog import Catalog
from twinpod_services.tokenizer_pod.fleet.served_model import Ability, ServedModel
from twinpod_services.tokenizer_pod.grpc import requests, responses
from twinpod_services.tokenizer_pod.media.images import Encoded
from twinpod_services.tokenizer_pod.offloading import run_sized
from twinpod_services.tokenizer_pod.serving import tokenization
from twinpod_services.tokenizer_pod.serving.admin import (
    load_adapter,
    reset_prefix_cache,
    unload_adapter,
)
from twinpod_services.tokenizer_pod.serving.admission import CallTracker
from twinpod_services.tokenizer_pod.serving.classification import classify
from twinpod_services.tokenizer_pod.serving.embedding import embed
from twinpod_services.tokenizer_pod.serving.generation import generate
from twinpod_services.tokenizer_pod.serving.pacer import Pacer
from twinpod_services.tokenizer_pod.serving.reranking import rerank

_ADMIN_SERVICES = ("twinpod.v1.AdapterService", "twinpod.v1.CacheService")
# A service is SERVING when the model has any of its abilities.
SERVICES = {
    "twinpod.v1.GenerateService": {Ability.GENERATE},
    "twinpod.v1.EmbedService": {Ability.EMBED, Ability.RERANK, Ability.CLASSIFY},
    "twinpod.v1.TokenizeService": {Ability.TOKENIZE},
    "twinpod.v1.ModelService": {Ability.TOKENIZE},
    **{name: {Ability.GENERATE, Ability.EMBED} for name in _ADMIN_SERVICES},
}


class PublicServices:
    """One method for each RPC of the API. gRPC cancels it when its client disconnects."""

    def __init__(self, catalog: Catalog, tracker: CallTracker) -> None:
        self._tracker = tracker
        self._catalog = catalog
        self._pacer = Pacer()
        self._reader = MessageReader(tracker.client_timeout)

    def add_to(self, server: grpc.aio.Server) -> None:
        for name in SERVICES:
            methods = descriptor_pool.Default().FindServiceByName(name).methods
            handlers = {method.name: self._handler(method) for method in methods}
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])

    # Were this a generator, a cancel that came during a write would leave it suspended, and the
    # engine running, until the garbage collector closed it.
    async def Generate(self, request: GenerateRequest, context: CallContext, rpc: Context) -> None:
        model = self._find(request.model, context)
        call = await run_sized(_work(context), partial(requests.read_generate_call, request))
        with_prompt_ids = request.return_token_ids
        async with aclosing(generate(model, call, context, self._pacer)) as deltas:
            async for delta in deltas:
                context.write_count += 1
                await rpc.write(responses.write_delta(delta, with_prompt_ids))
                context.write_count += 1

    async def Embed(self, request: EmbedRequest, context: CallContext) -> EmbedResponse:
        model = self._find(request.model, context)
        call = await run_sized(_work(context), partial(requests.read_embed_call, request))
        embeddings = await embed(model, call, context)
        work = sum(8 + len(vector) // 32 for vector in embeddings.vectors)
        return await run_sized(work, partial(responses.write_embeddings, embeddings))

    async def Rerank(self, request: RerankRequest, context: CallContext) -> RerankResponse:
        model = self._find(request.model, context)
        call = await run_sized(_work(context), partial(requests.read_rerank_call, request))
        return responses.write_ranking(await rerank(model, call, context))

    async def Classify(self, request: ClassifyRequest, context: CallContext) -> ClassifyResponse:
        model = self._find(request.model, context)
        call = await run_sized(_work(context), partial(requests.read_inputs, request))
        return responses.write_classifications(await classify(model, call, context))

    async def Tokenize(self, request: TokenizeRequest, context: CallContext) -> TokenizeResponse:
        model = self._find(request.model, context)
        read = partial(requests.read_prompt, request.prompt, "prompt")
        prompt = await run_sized(_work(context), read)
        if request.return_offsets:
            ids, offsets = await tokenization.tokenize_with_offsets(model.tokenizer, prompt)
            encoded = Encoded(ids)
        else:
            encoded, offsets = await tokenization.tokenize(model, prompt, context), []
        write = partial(responses.write_tokens, encoded, offsets)
        return await run_sized(len(encoded.ids), write)

    async def Detokenize(
        self, request: DetokenizeRequest, context: CallContext
    ) -> DetokenizeResponse:
        model = self._find(request.model, context)
        skip = request.skip_special_tokens or not request.HasField("skip_special_tokens")
        text = await tokenization.detokenize(model, request.token_ids, skip_special_tokens=skip)
        return responses.write_text(text)

    async def ListModels(
        self, request: ListModelsRequest, context: CallContext
    ) -> ListModelsResponse:
        models = self._catalog.listing(request.model)
        return ListModelsResponse(
            models=(responses.write_model(model, self._tracker) for model in models)
        )

    async def LoadAdapter(
        self, request: LoadAdapterRequest, context: CallContext
    ) -> LoadAdapterResponse:
        await load_adapter(self._catalog.find(request.model), request.name, request.path)
        return LoadAdapterResponse()

    async def UnloadAdapter(
        self, request: UnloadAdapterRequest, context: CallContext
    ) -> UnloadAdapterResponse:
        await unload_adapter(self._catalog.find(request.model), request.name)
        return UnloadAdapterResponse()

    async def ResetPrefixCache(
        self, request: ResetPrefixCacheRequest, context: CallContext
    ) -> ResetPrefixCacheResponse:
        await reset_prefix_cache(self._catalog.find(request.model))
        return ResetPrefixCacheResponse()

    def _handler(self, method: MethodDescriptor) -> Any:
        """gRPC would read a single request before its handler runs, and so before the key is
        checked. On the wire such a request is a stream of one, so it is declared as a stream.
        """
        kind, answer = GetMessageClass(method.input_type), getattr(self, method.name)
        as_admin = method.containing_service.full_name in _ADMIN_SERVICES

        async def handle(_requests: object, rpc: Context) -> Message | None:
            headers = dict(cast(Metadata, rpc.invocation_metadata()))
            id = request_id(headers.get("x-request-id"))
            serve = partial(answer, rpc=rpc) if method.server_streaming else answer
            try:
                async with self._tracker.admit(method.name, id, headers, as_admin) as context:
                    return await self._serve(kind, serve, context, rpc)
            except CallError as error:
                _set_status(rpc, error)
                return None

        declare = (
            grpc.stream_stream_rpc_method_handler
            if method.server_streaming
            else grpc.stream_unary_rpc_method_handler
        )
        return declare(handle, None, GetMessageClass(method.output_type).SerializeToString)

    async def _serve(
        self,
        kind: type[Message],
        answer: Callable[[Message, CallContext], Awaitable[Message | None]],
        context: CallContext,
        rpc: Context,
    ) -> Message | None:
        data = await self._reader.receive(rpc, context.bytes)
        request = await run_sized(_work(context), partial(parse, kind, data))
        del data
        return await answer(request, context)

    def _find(self, name: str, context: CallContext) -> ServedModel:
        model = self._catalog.find(name)
        context.model = model.name
        return model


def _work(context: CallContext) -> int:
    """The work of parsing the call's request, which is far cheaper than tokenizing it."""
    return context.bytes.held // 16


def _set_status(rpc: Context, error: CallError) -> None:
    """Fail the RPC. `abort` is avoided because its exception and the RPC form a cycle."""
    status = rpc_status.to_status(responses.write_status(error))
    rpc.set_code(status.code)
    rpc.set_details(status.details)
    rpc.set_trailing_metadata(status.trailing_metadata)
