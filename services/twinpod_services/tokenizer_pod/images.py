"""A call's images: fetched, checked against the context, and decoded off the event loop."""

import asyncio
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

from cachetools import LRUCache

from twinpod_engine.submission import ImageSpan, Pixels
from twinpod_services.errors import invalid
from twinpod_services.tokenizer_pod.image_access import ImageAccess
from twinpod_services.tokenizer_pod.image_sources import Fetcher
from twinpod_services.tokenizer_pod.limits import check_image_count
from twinpod_tokenizers.errors import ImageError
from twinpod_tokenizers.images.placing import place_images
from twinpod_tokenizers.images.processor import ImageProcessor, PreparedImage
from twinpod_tokenizers.prompts import ImagePart

_CACHE_BYTES = 256 * 2**20
_decoders = ThreadPoolExecutor(2, thread_name_prefix="images")  # The largest takes a gigabyte.


@dataclass(frozen=True, slots=True)
class Encoded:
    """A prompt as an engine takes it, and the pixels that the engine may ask for."""

    ids: list[int]
    spans: Sequence[ImageSpan] = ()
    pixels: Mapping[str, Pixels] = field(default_factory=dict)  # by digest


class Gallery:
    """Remembers prepared images by their files' hashes. It lives on one event loop."""

    def __init__(self, processor: ImageProcessor | None, access: ImageAccess) -> None:
        self._processor = processor
        self._access = access
        self._cache = LRUCache[bytes, PreparedImage](_CACHE_BYTES, lambda each: each.byte_count)

    async def prepare(
        self, tenant: str, prompt_field: str, parts: Sequence[ImagePart], most_tokens: int | None
    ) -> list[PreparedImage]:
        """Images that need more than `most_tokens` are refused from their headers."""
        if not parts:
            return []
        if (processor := self._processor) is None:
            raise invalid("model", "takes no images")
        check_image_count(prompt_field, len(parts))
        files = await self._fetch(parts)

        def glance() -> tuple[list[bytes], int]:
            least = 0
            for part, data in zip(parts, files, strict=True):
                with _blaming(part):
                    least += processor.least_token_count(data)
            return [hashlib.sha256(data).digest() + tenant.encode() for data in files], least

        hashes, least = await asyncio.to_thread(glance)
        if most_tokens is not None and least > most_tokens:
            reason = f"has {len(parts)} images of at least {least} tokens together"
            raise invalid(prompt_field, f"{reason}; the context length is {most_tokens}")

        images, loop = [], asyncio.get_running_loop()
        for part, data, hash in zip(parts, files, hashes, strict=True):
            if (image := self._cache.get(hash)) is None:
                with _blaming(part):
                    image = await loop.run_in_executor(_decoders, processor.prepare, data)
                self._cache[hash] = image
            images.append(image)
        return images

    def place(self, ids: list[int], images: Sequence[PreparedImage]) -> Encoded:
        """`ids` has a placeholder for each image."""
        if not images:
            return Encoded(ids)
        assert self._processor is not None
        ids, starts = place_images(ids, self._processor.placeholder_id, images)
        spans = [
            ImageSpan(start, len(image.ids), image.digest, *image.grid)
            for start, image in zip(starts, images, strict=True)
        ]
        return Encoded(ids, spans, {image.digest: image.views for image in images})

    async def _fetch(self, parts: Sequence[ImagePart]) -> list[bytes]:
        fetcher = Fetcher(self._access)

        async def fetch(part: ImagePart) -> bytes:
            with _blaming(part):
                return await fetcher.fetch(part.source)

        tasks = [asyncio.create_task(fetch(part)) for part in parts]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()


@contextmanager
def _blaming(part: ImagePart) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise invalid(part.field, str(error)) from error
