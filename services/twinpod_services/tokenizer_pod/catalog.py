"""Knows which models a worker serves, and which engines belong to each."""

import asyncio
import gc
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from twinpod_services.errors import CallError, Code, invalid
from twinpod_services.model_source import ModelSource
from twinpod_services.tokenizer_pod.link import Link
from twinpod_services.tokenizer_pod.served_model import ServedModel
from twinpod_tokenizers.bundle import Bundle


class UnfitEngineError(Exception):
    """The engine answers, but this worker must not use it."""


class Catalog:
    """Holds the model that it was given, or else those that its engines run."""

    def __init__(
        self,
        source: ModelSource | None,
        served_name: str | None,
        load: Callable[[str, Bundle], ServedModel],
    ) -> None:
        self.models: dict[str, ServedModel] = {}
        self.changed = asyncio.Event()
        self._source = source
        self._only_name = source.name if source else served_name
        self._load_model = load
        self._admitting = asyncio.Lock()
        self._lost_adapters: dict[str, ServedModel] = {}  # Each left with an engine of this model.

    def find(self, name: str) -> ServedModel:
        """An empty name means the only model."""
        if model := self.models.get(name):
            return model
        bases = self._current()
        if not name and len(bases) == 1:
            return bases[0]
        if adapted := next(filter(None, (base.adapted(name) for base in bases)), None):
            return adapted
        if (base := self._lost_adapters.get(name)) and not base.links:
            raise CallError(Code.UNAVAILABLE, f"no engine for {name} is connected")
        if name and self._admitting.locked():
            raise CallError(Code.UNAVAILABLE, "a model is still loading")
        names = ", ".join(model.name for model in self.listing(""))
        if not name:
            raise invalid("model", f"is required, since this pod serves {names}")
        raise CallError(Code.NOT_FOUND, f"is not served here; this pod serves {names}", "model")

    def listing(self, name: str) -> list[ServedModel]:
        """An empty name means all."""
        if name:
            return [self.find(name)]
        family = ([base, *map(base.adapted, base.adapter_names)] for base in self._current())
        return [model for each in family for model in each if model]

    async def load_given_model(self) -> None:
        if self._source is not None:
            await self._load(self._source.name, self._source.read_bundle())

    @asynccontextmanager
    async def using(self, link: Link) -> AsyncIterator[None]:
        """Raises UnfitEngineError or BundleError."""
        async with self._admitting:
            model = await self._model_for(link)
            model.links.append(link)
        model.linked.set()
        model.linked.clear()
        self.changed.set()
        try:
            yield
        finally:
            model.links.remove(link)
            self._lost_adapters |= dict.fromkeys(link.adapters, model)
            self.changed.set()

    def _current(self) -> list[ServedModel]:
        """A model whose engines are all gone still has its name, but is listed only if alone."""
        if not self.models:
            raise CallError(Code.UNAVAILABLE, "no model is loaded yet")
        every = [self.models[name] for name in sorted(self.models)]
        return [model for model in every if model.links] or every

    async def _model_for(self, link: Link) -> ServedModel:
        welcome = link.welcome
        name = self._only_name or welcome.model
        model = self.models.get(name)
        # With nothing given and no other engine to agree with, the engine is right by definition.
        if model is None or (
            self._source is None
            and not model.links
            and model.bundle_digests != welcome.bundle_digests
        ):
            model = await self._load(name, await link.fetch_bundle())

        ours, theirs = model.bundle_digests, welcome.bundle_digests
        if differing := sorted({name for name, _ in ours.items() ^ theirs.items()}):
            raise UnfitEngineError(
                f"it serves {welcome.model}, which differs from {model.name} "
                f"in {', '.join(differing)}"
            )
        if any(
            other.welcome.checkpoint_digest != welcome.checkpoint_digest for other in model.links
        ):
            raise UnfitEngineError("its checkpoint differs from that of the engines in use")
        return model

    async def _load(self, name: str, bundle: Bundle) -> ServedModel:
        self.models[name] = model = await asyncio.to_thread(self._load_model, name, bundle)
        # A full collection would otherwise walk the vocabulary, with every stream waiting.
        gc.collect()
        gc.freeze()
        self.changed.set()
        return model
