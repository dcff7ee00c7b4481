"""One model as a worker knows it: its tokenizer, its defaults and the engines that run it."""

import asyncio
import random
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Self

from twinpod_engine.api.report import Capabilities
from twinpod_engine.api.submission import Sampling
from twinpod_engine.api.virtual_tokens import beside_virtual_tokens
from twinpod_services.errors import CallError, Code
from twinpod_services.runtime.budgets import Lease, check_fits_alone
from twinpod_services.runtime.default_sampling import default_sampling
from twinpod_services.tokenizer_pod.fleet.link import Link
from twinpod_services.tokenizer_pod.media.access import MediaAccessOptions
from twinpod_services.tokenizer_pod.media.images import ImageCache
from twinpod_tokenizers.bundle import Bundle
from twinpod_tokenizers.errors import BundleError
from twinpod_tokenizers.generation_defaults import DecoderDefaults, GenerationDefaults
from twinpod_tokenizers.loading import load_tokenizer
from twinpod_tokenizers.media.confinement import can_decode
from twinpod_tokenizers.named_prompts import NamedPrompts
from twinpod_tokenizers.replies.choosing import choose_reasoning, choose_tool_parser
from twinpod_tokenizers.replies.options import ToolParserOptions
from twinpod_tokenizers.replies.reasoning import ReasoningFormat
from twinpod_tokenizers.replies.tool_parser import ToolParser
from twinpod_tokenizers.tokenizer import Tokenizer
from twinpod_tokenizers.whisper import WhisperFormat, whisper_format


class Ability(Enum):
    TOKENIZE = auto()
    GENERATE = auto()
    EMBED = auto()
    CHAT = auto()
    FILL_IN_MIDDLE = auto()
    RERANK = auto()
    TOOLS = auto()
    IMAGES = auto()
    VIDEOS = auto()
    CLASSIFY = auto()
    AUDIO = auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class ServedModel:
    name: str
    base_name: str
    adapter: str = ""  # the adapter's digest, if this is the base model with an adapter
    bundle_digests: dict[str, str]
    checkpoint_digest: str = ""  # that of its engines
    tokenizer: Tokenizer
    tool_parser: ToolParser | None
    reasoning: ReasoningFormat | None
    image_cache: ImageCache
    eos_ids: frozenset[int]
    default_sampling: Sampling
    decoder: DecoderDefaults | None  # for an encoder-decoder
    whisper: WhisperFormat | None
    prompts: NamedPrompts
    auto_truncates: bool
    failover_seconds: float
    seeds: random.Random  # for requests that have none
    links: list[Link] = field(default_factory=list)
    linked: asyncio.Event = field(default_factory=asyncio.Event)  # pulses as a link is added

    @classmethod
    def load(
        cls,
        name: str,
        bundle: Bundle,
        parsers: ToolParserOptions,
        access: MediaAccessOptions,
        failover_seconds: float,
        seeds: random.Random | None = None,
        auto_truncates: bool = False,
    ) -> Self:
        """Takes seconds: call it off the event loop."""
        tokenizer = load_tokenizer(bundle)
        _ = tokenizer.vocabulary.text_bytes  # Computed now, or the first reply would wait for it.
        defaults = GenerationDefaults.from_bundle(bundle, tokenizer.vocabulary)
        whisper = whisper_format(bundle, tokenizer)
        if whisper and not can_decode():
            raise BundleError(f"{name} hears only audio: install Twinpod with its extra [audio]")
        return cls(
            name=name,
            failover_seconds=failover_seconds,
            seeds=seeds or random.Random(),
            base_name=name,
            bundle_digests=bundle.digests,
            tokenizer=tokenizer,
            tool_parser=choose_tool_parser(parsers, tokenizer),
            reasoning=choose_reasoning(parsers, tokenizer),
            image_cache=ImageCache(tokenizer, access),
            eos_ids=defaults.eos_ids,
            default_sampling=default_sampling(bundle, defaults),
            decoder=defaults.decoder,
            whisper=whisper,
            prompts=NamedPrompts.from_bundle(bundle),
            auto_truncates=auto_truncates,
        )

    @property
    def abilities(self) -> list[Ability]:
        """What the model can do now."""
        sees = self.capabilities().takes_images if self.links else self.tokenizer.image_processor
        hears = self.capabilities().takes_audio if self.links else self.tokenizer.audio_processor
        able = {
            Ability.TOKENIZE: True,
            Ability.GENERATE: bool(self.links) and self.capabilities().generates,
            Ability.EMBED: bool(self.links) and not (self.capabilities().labels or self.decoder),
            Ability.CHAT: self.tokenizer.takes_chat,
            Ability.FILL_IN_MIDDLE: self.tokenizer.takes_fill_in_middle,
            Ability.RERANK: bool(self.links) and self.capabilities().reranks,
            Ability.TOOLS: self.tokenizer.takes_tools and self.tool_parser is not None,
            Ability.IMAGES: bool(sees and self.image_cache.takes("image")),
            Ability.VIDEOS: bool(sees and self.image_cache.takes("video")),
            Ability.AUDIO: bool(hears and self.image_cache.takes("audio")),
            Ability.CLASSIFY: bool(self.links and self.capabilities().labels),
        }
        return [ability for ability in able if able[ability]]

    @property
    def adapter_names(self) -> list[str]:
        return sorted({name for link in self.links for name in link.adapters})

    def adapted(self, name: str) -> Self | None:
        """This model with the named adapter, if an engine has it. The two share their links."""
        digest = next((link.adapters[name] for link in self.links if name in link.adapters), None)
        return None if digest is None else replace(self, name=name, adapter=digest)

    def revised(self, checkpoint_digest: str) -> Self:
        """The same tokenizer, for the engines of another checkpoint."""
        return replace(self, checkpoint_digest=checkpoint_digest, links=[], linked=asyncio.Event())

    def hold_tokens(self, lease: Lease, count: int) -> None:
        """Count a prompt as in flight. Raises CallError, also if no engine could take the call."""
        most = min(link.info.max_tokens_per_call for link in self.live_links())
        check_fits_alone(lease.held + count, most, "tokens")
        lease.hold(count)

    def capabilities(self) -> Capabilities:
        """What every engine can do. They run one checkpoint, so only their limits can differ."""
        offers = [
            beside_virtual_tokens(link.info.capabilities, self.adapter)
            for link in self.live_links()
        ]
        return replace(
            min(offers, key=lambda offer: offer.context_length),
            encoder_length=min(offer.encoder_length for offer in offers),
            is_deterministic=all(offer.is_deterministic for offer in offers),
            queue_limit=min(offer.queue_limit for offer in offers),
        )

    def live_links(self) -> list[Link]:
        links = self.links
        if self.adapter:
            links = [link for link in links if self.adapter in link.adapters.values()]
        if not links:
            raise CallError(Code.UNAVAILABLE, f"no engine for {self.name} is connected")
        return links
