"""The KV cache as the scheduler sees it: look up, reserve, publish, release.

This is the block manager of paged attention. The scheduler speaks of tokens, and all arithmetic on
pages is here. A call takes effect at once, ahead of the device, which is safe because steps run in
the order of their plans.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, takewhile
from math import inf
from typing import NamedTuple

from twinpod_engine.cache.encoder_pages import EncoderPages, HeldEncoding
from twinpod_engine.cache.host_tier import HostTier
from twinpod_engine.cache.layout import CacheLayout, Group
from twinpod_engine.cache.names import CacheKey, Naming, common_length
from twinpod_engine.cache.pool import Page, PagePool
from twinpod_engine.cache.states import HeldState, StateKeeper, StateTraffic


class PageGrant(NamedTuple):
    """New entries for a row of one group's page table."""

    row: int
    group: int
    start: int  # the place of the first page among the row's
    slabs: Sequence[int]  # those of each page in turn


@dataclass(slots=True)
class _Held:
    """A request's pages in one group. A sliding window has let go of those before `first`."""

    first: int
    pages: list[Page]
    granted: int  # The page table has the pages before this one.

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


@dataclass(slots=True)
class PageSet:
    """What one request holds in the cache. Only `KVCache` changes it."""

    key: CacheKey
    covered: int = 0  # Up to this many tokens, the request need not call `reserve`.
    published: int = 0  # the leading pages that have been offered to other requests
    _length: int = 0  # the tokens that it came with
    _skippable: int = 0  # the pages that it looked for
    _groups: list[_Held] = field(default_factory=list)
    # The pages at which other prompts are likely to leave this one. Their windows are kept longer.
    _forks: tuple[int, ...] = ()
    _state: HeldState | None = None
    _encoding: HeldEncoding | None = None
    _last_seen: bytes | None = None  # the name of the last page that `peek` found
    _ticket: int = 0  # of the last of its pages that comes from the host

    @property
    def needs_encoder(self) -> bool:
        """Whether the encoder must run before the request's first step. `look_up` decides it."""
        return self._encoding is not None and not self._encoding.is_written


class KVCache:
    def __init__(
        self,
        layout: CacheLayout,
        slab_count: int,
        *,
        token_budget: int,
        caches_prefixes: bool = True,
        checkpoint_digest: str = "",
        has_host_tier: bool = False,
        has_draft_head: bool = False,
    ) -> None:
        self.page_size, self.slab_bytes = layout.page_size, layout.slab_bytes
        self.slab_count = slab_count
        # For comparing shares. It counts a window's layers as if they kept every token.
        self.token_count = slab_count // layout.page_slabs * self.page_size if slab_count else inf
        self._layout, self._groups = layout, layout.groups
        self._token_budget = token_budget
        self._caches_prefixes = caches_prefixes and bool(layout.groups)
        model = f"{checkpoint_digest} {layout.page_size} {layout.specs} {layout.states}"
        self._naming = Naming(model, layout.page_size, lookahead=int(has_draft_head))
        # The pool's last group has the states or the encoder's pages. No model has both.
        last = layout.encoder.page_slabs if layout.encoder else layout.state_slabs
        self.pool = PagePool(slab_count, [*(group.page_slabs for group in layout.groups), last])
        self._encoder = EncoderPages(self.pool, layout, model, self._caches_prefixes)
        self.host = HostTier(self.pool, layout.slab_bytes) if has_host_tier else None
        # What can be found, in either tier: each group's pages, and the snapshots of states.
        named: Sequence[Mapping[bytes, Page]] = (self.host or self.pool).named
        *self._named, self._snapshots = named
        self._states = None
        if layout.state_slabs:
            self._states = StateKeeper(
                self.pool, len(layout.groups), self._naming, self._caches_prefixes, self._keep
            )
        self._windowed = [i for i, group in enumerate(layout.groups) if group.window is not None]
        self._request_count = 0
        self.transfer_count = 0  # those that hold pages of the pool

    @property
    def used_slab_count(self) -> int:
        return self.slab_count - self.pool.available

    def peek(self, pages: PageSet, skippable: int) -> int:
        """Estimate what `look_up` would find. Call it when a request arrives."""
        count = self._findable_pages(pages.key, skippable)
        if self._states:
            self._states.note(pages.key, count)
        for page in range(count):
            name = pages.key.name_pages(page + 1, self._naming)[page]
            if not any(name in named for named in self._named):
                return page * self.page_size
            pages._last_seen = name
        return count * self.page_size

    def should_wait_for_host(self, pages: PageSet) -> bool:
        """Whether its loads would only queue, in room taken from prompts that could run now.

        A prefix is evicted from its end, so the last page that `peek` found stands for all.
        """
        return self.host is not None and self.host.is_too_busy_for(pages._last_seen)

    def look_up(self, pages: PageSet, skippable: int, length: int) -> int | None:
        """Hold the longest cached prefix within `skippable` tokens, and give its length.

        Gives None, and holds nothing, if the rest of the `length` tokens would not fit. Otherwise
        the first `reserve` cannot fail, unless another request's comes before it.
        """
        if not self._groups:  # An encoder keeps nothing, and sees very many short requests.
            pages.covered = length
            return 0
        names = self.name_pages(pages.key, skippable)
        count, (hit, matched) = len(names), self.match(names)
        found = []
        for group, named in zip(self._groups, self._named, strict=True):
            first = self._layout.first_page(group, hit)
            found.append(_Held(first, [named[name] for name in names[first:hit]], first))
        encoding = self._encoder.find(pages.key) if pages.key.encoder_input else None
        if not self._has_room(found, encoding, length):
            return None
        if encoding:
            self._encoder.hold(encoding)
            pages._encoding = encoding
        if self.host:
            pages._ticket = self._restore(self.host, found, names[:hit])
        for held in found:
            self.pool.hold(held.pages)
        self._request_count += 1
        pages.published, pages._length, pages._groups = hit, length, found
        pages._skippable = count
        if self._states:
            pages._state = self._states.start(pages.key, length, hit, matched)
        pages._forks = hit, matched, count - 1, count
        return hit * self.page_size

    def name_pages(self, key: CacheKey, skippable: int) -> list[bytes]:
        count = self._findable_pages(key, skippable)
        return key.name_pages(count, self._naming)[:count]

    def match(self, names: Sequence[bytes]) -> tuple[int, int]:
        """Count the pages of the longest hit, and those that full attention alone has."""
        matched = self._match_full_attention(names)
        hit = self._match_windows(names, matched)
        while self._states and hit and names[hit - 1] not in self._snapshots:
            hit = self._match_windows(names, hit - 1)
        return hit, matched

    def needed_for(self, names: Sequence[bytes]) -> list[tuple[int, bytes]]:
        """Give the group and name of all that a hit on these pages takes, with any snapshot."""
        needed = [
            (index, name)
            for index, group in enumerate(self._groups)
            for name in names[self._layout.first_page(group, len(names)) :]
        ]
        return needed + [(len(self._groups), name) for name in names[-1:] if self._states]

    def is_restoring(self, pages: PageSet) -> bool:
        """Whether some of what `look_up` found is still on its way from the host."""
        return self.host is not None and not self.host.has_arrived(pages._ticket)

    def reserve(self, pages: PageSet, row: int, verified: int, end: int) -> list[PageGrant] | None:
        """Make room to compute up to `end` tokens. Gives None if there is none.

        Full attention gets the whole prompt's pages at once. A sliding window gets them chunk by
        chunk, and first lets go of those behind the `verified` tokens, which are never taken back.
        """
        if self._windowed:
            self._slide_windows(pages, verified)
        missing = []
        slab_count = self._layout.state_slabs if pages._state and not pages._state.own else 0
        if encoding := pages._encoding:
            slab_count += self._encoder.slabs_needed(encoding)
        for group, held in zip(self._groups, pages._groups, strict=True):
            length = max(end, pages._length) if group.window is None else end
            missing.append(max(self._layout.page_count(length) - held.end, 0))
            slab_count += missing[-1] * group.page_slabs
        if slab_count > self.pool.available:
            return None

        if self._states and pages._state:
            self._states.reserve(pages._state)
        grants = []
        if encoding and (slabs := self._encoder.reserve(encoding)):
            grants.append(PageGrant(row, self._encoder.group, 0, slabs))
        for index, held in enumerate(pages._groups):
            held.pages += self.pool.allocate(index, missing[index])
            if fresh := held.pages[held.granted - held.first :]:
                slabs = [slab for page in fresh for slab in page.slabs]
                grants.append(PageGrant(row, index, held.granted, slabs))
                held.granted = held.end
        if self._windowed and end - verified > self.page_size:
            pages.covered = end  # The next step can let go of this chunk.
        else:
            pages.covered = min((h.end * self.page_size for h in pages._groups), default=end)
        return grants

    def reserve_drafts(self, pages: PageSet, end: int, count: int) -> bool:
        """Beside `reserve`: make room to take back the last `count` of `end` tokens."""
        if self._states and pages._state:
            return self._states.reserve_drafts(pages._state, end, count)
        return True

    def plan_states(self, steps: Iterable[tuple[PageSet, int, int]]) -> StateTraffic | None:
        """Take a step's requests, with their tokens before it and after it. Call it last."""
        if self._states is None:
            return None
        return self._states.plan([(p._state, start, end) for p, start, end in steps if p._state])

    def publish(self, pages: PageSet, verified: int) -> None:
        """Let other requests find the full pages of the first `verified` tokens."""
        count = self._findable_pages(pages.key, verified)
        if count <= pages.published:
            return
        names = pages.key.name_pages(count, self._naming)
        for held in pages._groups:
            for index in range(pages.published, count):
                self.pool.publish(held.pages[index - held.first], names[index])
        for index, group in enumerate(self._groups):
            if group.window is None:  # Most of a window's pages are never wanted again.
                self._keep(index, names[pages.published : count])
        pages.published = count

    def publish_encoding(self, pages: PageSet) -> None:
        """Call it when the step that runs the request's encoder is planned."""
        assert pages._encoding is not None
        self._encoder.publish(pages._encoding)

    def release(self, pages: PageSet, verified: int) -> None:
        """Let go of everything. The `verified` tokens stay cached, and go from their end back."""
        if not self._groups:
            return
        self.publish(pages, verified)
        if self._states and pages._state:
            self._states.release(pages._state)
        for index, held in enumerate(pages._groups):
            self._keep(index, pages.key.names[held.first : pages.published][::-1])
            # A page that came second to its name gives way, and counts as a use of its twin.
            for place, page in enumerate(held.pages[: max(pages.published - held.first, 0)]):
                if page.name is None:
                    held.pages[place] = self.pool.publish(page, pages.key.names[held.first + place])
                    self.pool.hold((held.pages[place],))
                    self.pool.release((page,))
            self.pool.release(reversed(held.pages))
        if pages._encoding:
            self._encoder.release(pages._encoding)
        self._request_count -= 1
        pages.covered, pages.published, pages._groups = 0, 0, []
        pages._state = pages._encoding = None

    def will_share(
        self, other: PageSet, begun: Iterable[PageSet], planned: Iterable[PageSet]
    ) -> bool:
        """Whether `other` would find more by waiting for the prompts that have `begun`.

        With recurrent states that takes a snapshot where they fork, which this asks for. Unlike
        pages, a snapshot is not yet there for the step in which it is `planned`.
        """
        theirs, first = other.key.names, other.published
        if first >= other._skippable:
            return False
        for pages in chain(begun, planned if self._states else ()):
            ours = pages.key.names
            if first >= len(ours) or ours[first] != theirs[first]:
                continue
            if self._states and pages._state:
                common = common_length(ours, theirs, min(len(ours), other._skippable))
                if self._states.ask_for(pages._state, common):
                    return True
            elif pages.published <= first:
                return True
        return False

    def reset(self) -> None:
        """Let nothing be found. A running request publishes its pages anew when it lets go."""
        self.pool.forget_names()
        if self.host:
            self.host.forget_names()

    def check_idle(self) -> None:
        """Call it when no request runs. A lost page would shrink the cache for good, unseen."""
        is_copying = self.transfer_count or (self.host and self.host.busy)
        if (lost := self.used_slab_count) and not is_copying:
            raise RuntimeError(f"no request runs, but {lost} slabs of the KV cache are held")

    def _findable_pages(self, key: CacheKey, tokens: int) -> int:
        if not self._caches_prefixes:
            return 0
        return max(min(tokens // self.page_size, key.nameable_pages(self._naming)), 0)

    def _restore(self, host: HostTier, found: Sequence[_Held], names: Sequence[bytes]) -> int:
        """Replace the host's pages in `found` with the device's. Give the ticket to wait for."""
        ticket = host.restore(self.needed_for(names))
        for held, named in zip(found, self.pool.named, strict=False):
            held.pages = [named[name] for name in names[held.first :]]
        return ticket

    def _keep(self, group: int, names: Sequence[bytes]) -> None:
        if self.host:
            self.host.keep(group, names)

    def _match_full_attention(self, names: Sequence[bytes]) -> int:
        """Count the leading pages that the layers without a window have."""
        for group, named in zip(self._groups, self._named, strict=True):
            if group.window is None:
                return len(list(takewhile(named.__contains__, names)))
        return len(names)

    def _match_windows(self, names: Sequence[bytes], hit: int) -> int:
        """Shorten a hit until every window has the pages that come just before its end."""
        first_page = self._layout.first_page
        for page in reversed(range(hit)):
            readers = [i for i in self._windowed if page >= first_page(self._groups[i], hit)]
            if not readers:
                break
            if any(names[page] not in self._named[index] for index in readers):
                hit = page
        return hit

    def _has_room(self, found: Sequence[_Held], encoding: HeldEncoding | None, length: int) -> bool:
        # A spare page for each running request keeps the newcomer from being preempted at once.
        needed = self._request_count * self._layout.page_slabs + self._layout.peak_state_slabs
        needed += self._encoder.slabs_needed(encoding) if encoding else 0
        for group, held in zip(self._groups, found, strict=True):
            idle = sum(page.holders == 0 for page in held.pages)
            peak = self._layout.peak_pages(group, length, self._token_budget)
            needed += group.page_slabs * min(
                idle + self._layout.page_count(length) - held.end, peak
            )
        return needed <= self.pool.available

    def _slide_windows(self, pages: PageSet, verified: int) -> None:
        """A long prompt passes far more pages than any hit will use, so those are evicted first."""
        self.publish(pages, verified)
        for index in self._windowed:
            group, held = self._groups[index], pages._groups[index]
            first = self._layout.first_page(group, verified // self.page_size)
            for page, behind in zip(range(held.first, first), held.pages, strict=False):
                if is_useful := self._is_useful(pages, group, page):
                    self._keep(index, pages.key.names[page : page + 1])
                self.pool.release((behind,), evict_first=not is_useful)
            if first > held.first:
                held.first, held.pages = first, held.pages[first - held.first :]

    def _is_useful(self, pages: PageSet, group: Group, page: int) -> bool:
        """Without full attention, nothing shows where prompts fork, and any page may be wanted."""
        return len(self._windowed) == len(self._groups) or any(
            self._layout.first_page(group, fork) <= page < fork for fork in pages._forks
        )
