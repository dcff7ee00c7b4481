"""The public gRPC services: each reads a call, finds its model, and writes the answer."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeVar, cast

import grpc
from google.protobuf.message import Message
from grpc_status import rpc_status

from twinpod.transport import Metadata
from twinpod.v1 import (
    adapter_pb2_grpc,
    embed_pb2_grpc,
    generate_pb2_grpc,
    model_pb2_grpc,
    tokenize_pb2_grpc,
)
from twinpod.v1.adapter_pb2 import (
    LoadAdapterRequest,
    LoadAdapterResponse,
    UnloadAdapterRequest,
    UnloadAdapterResponse,
)
from twinpod.v1.embed_pb2 import EmbedRequest, EmbedResponse, RerankRequest, RerankResponse
from twinpod.v1.generate_pb2 import GenerateRequest, GenerateResponse
from twinpod.v1.model_pb2 import ListModelsRequest, ListModelsResponse
from twinpod.v1.tokenize_pb2 import (
    DetokenizeRequest,
    DetokenizeResponse,
    TokenizeRequest,
    TokenizeResponse,
)
from twinpod_services.errors import CallError
from twinpod_services.tokenizer_pod import grpc_requests, grpc_responses, tokenization
from twinpod_services.tokenizer_pod.adapters import load_adapter, unload_adapter
from twinpod_services.tokenizer_pod.catalog import Catalog
from twinpod_services.tokenizer_pod.embedding import embed
from twinpod_services.tokenizer_pod.generation import generate
from twinpod_services.tokenizer_pod.images import Encoded
from twinpod_services.tokenizer_pod.offloading import run_sized
from twinpod_services.tokenizer_pod.pacer import Pacer
from twinpod_services.tokenizer_pod.reranking import rerank
from twinpod_services.tokenizer_pod.served_model import Ability, ServedModel
from twinpod_services.tokenizer_pod.tickets import Desk, Ticket

# A service is SERVING when the model has any of its abilities.
SERVICES = {
    "twinpod.v1.GenerateService": {Ability.GENERATE},
    "twinpod.v1.EmbedService": {Ability.EMBED, Ability.RERANK},
    "twinpod.v1.TokenizeService": {Ability.TOKENIZE},
    "twinpod.v1.ModelService": {Ability.TOKENIZE},
    "twinpod.v1.AdapterService": {Ability.GENERATE, Ability.EMBED},
}

Context = grpc.aio.ServicerContext[Any, Any]
Call = TypeVar("Call")


class PublicServices(
    generate_pb2_grpc.GenerateServiceServicer,
    embed_pb2_grpc.EmbedServiceServicer,
    tokenize_pb2_grpc.TokenizeServiceServicer,
    model_pb2_grpc.ModelServiceServicer,
    adapter_pb2_grpc.AdapterServiceServicer,
):
    """gRPC cancels a handler's task when its client hangs up or its deadline passes."""

    def __init__(self, catalog: Catalog, desk: Desk) -> None:
        self._desk = desk
        self._catalog = catalog
        self._pacer = Pacer()

    def add_to(self, server: grpc.aio.Server) -> None:
        generate_pb2_grpc.add_GenerateServiceServicer_to_server(self, server)
        embed_pb2_grpc.add_EmbedServiceServicer_to_server(self, server)
        tokenize_pb2_grpc.add_TokenizeServiceServicer_to_server(self, server)
        model_pb2_grpc.add_ModelServiceServicer_to_server(self, server)
        adapter_pb2_grpc.add_AdapterServiceServicer_to_server(self, server)

    # Were this a generator, a cancel that came during a write would leave it suspended, and the
    # engine running, until the garbage collector closed it.
    async def Generate(  # type: ignore[override]
        self,
        request: GenerateRequest,
        context: grpc.aio.ServicerContext[GenerateRequest, GenerateResponse],
    ) -> None:
        async with self._serving("Generate", context) as ticket:
            model = self._find(request.model, ticket)
            call = await _read(request, lambda: grpc_requests.read_generate_call(request))
            async with aclosing(generate(model, call, ticket, self._pacer)) as parts:
                async for part in parts:
                    await context.write(grpc_responses.write_part(part))

    async def Embed(self, request: EmbedRequest, context: Context) -> EmbedResponse:
        async with self._serving("Embed", context) as ticket:
            model = self._find(request.model, ticket)
            call = await _read(request, lambda: grpc_requests.read_embed_call(request))
            embeddings = await embed(model, call, ticket)
            work = sum(map(len, embeddings.vectors)) // 4
            return await run_sized(work, lambda: grpc_responses.write_embeddings(embeddings))

    async def Rerank(self, request: RerankRequest, context: Context) -> RerankResponse:
        async with self._serving("Rerank", context) as ticket:
            model = self._find(request.model, ticket)
            call = await _read(request, lambda: grpc_requests.read_rerank_call(request))
            return grpc_responses.write_ranking(await rerank(model, call, ticket))

    async def Tokenize(self, request: TokenizeRequest, context: Context) -> TokenizeResponse:
        async with self._serving("Tokenize", context) as ticket:
            model = self._find(request.model, ticket)
            prompt = await _read(
                request, lambda: grpc_requests.read_prompt(request.prompt, "prompt")
            )
            if request.return_offsets:
                ids, offsets = await tokenization.tokenize_with_offsets(model.tokenizer, prompt)
                encoded = Encoded(ids)
            else:
                encoded, offsets = await tokenization.tokenize(model, prompt, ticket), []
            return await run_sized(
                len(encoded.ids), lambda: grpc_responses.write_tokens(encoded, offsets)
            )

    async def Detokenize(self, request: DetokenizeRequest, context: Context) -> DetokenizeResponse:
        async with self._serving("Detokenize", context) as ticket:
            model = self._find(request.model, ticket)
            skip = request.skip_special_tokens or not request.HasField("skip_special_tokens")
            text = await tokenization.detokenize(model, request.token_ids, skip_special_tokens=skip)
            return grpc_responses.write_text(text)

    async def ListModels(self, request: ListModelsRequest, context: Context) -> ListModelsResponse:
        async with self._serving("ListModels", context):
            models = self._catalog.listing(request.model)
            return ListModelsResponse(models=map(grpc_responses.write_model, models))

    async def LoadAdapter(
        self, request: LoadAdapterRequest, context: Context
    ) -> LoadAdapterResponse:
        async with self._serving("LoadAdapter", context, as_admin=True):
            await load_adapter(self._catalog.find(request.model), request.name, request.path)
            return LoadAdapterResponse()

    async def UnloadAdapter(
        self, request: UnloadAdapterRequest, context: Context
    ) -> UnloadAdapterResponse:
        async with self._serving("UnloadAdapter", context, as_admin=True):
            await unload_adapter(self._catalog.find(request.model), request.name)
            return UnloadAdapterResponse()

    def _find(self, name: str, ticket: Ticket) -> ServedModel:
        model = self._catalog.find(name)
        ticket.model = model.name
        return model

    @asynccontextmanager
    async def _serving(
        self, method: str, context: Context, as_admin: bool = False
    ) -> AsyncIterator[Ticket]:
        headers = dict(cast(Metadata, context.invocation_metadata()))
        try:
            with self._desk.ticket(method, headers, as_admin) as ticket:
                yield ticket
        except CallError as error:
            await context.abort_with_status(
                rpc_status.to_status(grpc_responses.write_status(error))
            )


async def _read(request: Message, read: Callable[[], Call]) -> Call:
    """Reading is far cheaper than tokenizing, but a batch can have millions of messages."""
    return await run_sized(request.ByteSize() // 16, read)
