"""Knows what a worker serves, and keeps it linked to the engines that agree."""

import asyncio
import gc
import logging
from functools import partial
from typing import NoReturn

import grpc

from twinpod.transport import channel_options
from twinpod_services.errors import CallError, Code, FatalError
from twinpod_services.model_source import ModelSource
from twinpod_services.tokenizer_pod.image_access import ImageAccess
from twinpod_services.tokenizer_pod.link import Link, open_link
from twinpod_services.tokenizer_pod.served_model import ServedModel
from twinpod_tokenizers.bundle import Bundle
from twinpod_tokenizers.errors import BundleError
from twinpod_tokenizers.replies.options import ToolParserOptions

_log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
# How an engine refuses the link's version, and how anything else says that it is no engine.
_REFUSALS = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNIMPLEMENTED)


class _UnfitEngineError(Exception):
    """The engine answers, but this worker must not use it."""


class Catalog:
    """Holds the model that it was given, or else the one that its engines run."""

    def __init__(
        self,
        source: ModelSource | None,
        served_name: str | None,
        parsers: ToolParserOptions,
        access: ImageAccess,
    ) -> None:
        self.model: ServedModel | None = None
        self.changed = asyncio.Event()
        self._source = source
        self._served_name = served_name
        self._load_model = partial(ServedModel.load, parsers=parsers, access=access)
        self._admitting = asyncio.Lock()
        self._was_linked = False

    def find(self, name: str) -> ServedModel:
        """An empty name means the only model."""
        if self.model is None:
            raise CallError(Code.UNAVAILABLE, "no model is loaded yet")
        if name in ("", self.model.name):
            return self.model
        if adapted := self.model.adapted(name):
            return adapted
        names = ", ".join(model.name for model in self.listing(""))
        raise CallError(Code.NOT_FOUND, f"is not served here; this pod serves {names}", "model")

    def listing(self, name: str) -> list[ServedModel]:
        """An empty name means all."""
        model = self.find(name)
        return [model, *map(self.find, () if name else model.adapter_names)]

    async def load_given_model(self) -> None:
        if self._source is not None:
            await self._load(self._source.name, self._source.read_bundle())

    async def stay_linked(self, address: str) -> NoReturn:
        """An unfit engine is fatal until some engine has been fit. After that it is left out."""
        logged = None
        async with grpc.aio.insecure_channel(address, channel_options()) as channel:
            while True:
                try:
                    await self._use_engine(address, channel)
                except _UnfitEngineError as error:
                    complaint = f"cannot use the engine at {address}: {error}"
                    if not self._was_linked:
                        raise FatalError(complaint) from error
                    if complaint != logged:
                        _log.error("%s", complaint)
                    logged = complaint
                await asyncio.sleep(_RETRY_SECONDS)

    async def _use_engine(self, address: str, channel: grpc.aio.Channel) -> None:
        """Return when the link is lost."""
        link = None
        try:
            async with open_link(channel) as link:
                async with self._admitting:
                    model = await self._model_for(link)
                    model.links.append(link)
                self._was_linked = True
                self.changed.set()
                try:
                    await link.carry()
                finally:
                    model.links.remove(link)
                    self.changed.set()
        except grpc.aio.AioRpcError as error:
            if error.code() in _REFUSALS:
                raise _UnfitEngineError(error.details()) from error
            if link is not None:
                _log.warning("Lost the engine at %s; waiting for it to return", address)
        except BundleError as error:
            raise _UnfitEngineError(error) from error

    async def _model_for(self, link: Link) -> ServedModel:
        welcome, model = link.welcome, self.model
        # With nothing given and no other engine to agree with, the engine is right by definition.
        if model is None or (self._source is None and not model.links):
            name = self._served_name or welcome.model
            if model is None or (model.name, model.bundle_digests) != (
                name,
                welcome.bundle_digests,
            ):
                model = await self._load(name, await link.fetch_bundle())

        ours, theirs = model.bundle_digests, welcome.bundle_digests
        if differing := sorted({name for name, _ in ours.items() ^ theirs.items()}):
            raise _UnfitEngineError(
                f"it serves {welcome.model}, which differs from {model.name} "
                f"in {', '.join(differing)}"
            )
        if any(
            other.welcome.checkpoint_digest != welcome.checkpoint_digest for other in model.links
        ):
            raise _UnfitEngineError("its checkpoint differs from that of the engines in use")
        return model

    async def _load(self, name: str, bundle: Bundle) -> ServedModel:
        self.model = await asyncio.to_thread(self._load_model, name, bundle)
        # A full collection would otherwise walk the vocabulary, with every stream waiting.
        gc.collect()
        gc.freeze()
        self.changed.set()
        return self.model
