"""The books of recurrent states: each running request's own, and snapshots of prefixes.

A state cannot be cut back to a shorter prefix, as keys and values can. So a cache hit needs a
*snapshot*: the state at a page's edge, under that page's name. One is taken at the last edge of a
prompt and of a reply, and where prompts fork.

A step reads a request's state from one place and saves it to any others, so nothing is copied: a
hit reads the snapshot itself. A state is a page of the pool, and is known by its first slab.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from cachetools import LRUCache

from twinpod_engine.cache.names import CacheKey, Naming
from twinpod_engine.cache.pool import Page, PagePool

NO_STATE = 0  # As a source, it is all zeros.
# A template can end a prompt with a few tokens, such as "<think>", that the next turn leaves out.
_PROMPT_TAIL = 8
_NOTED_PAGES = 65536


class StateAccess(NamedTuple):
    """Where one request's state comes from in a step, and where it goes."""

    source: int
    saves: Sequence[tuple[int, int]]  # after so many of the request's tokens, to this state


class StateTraffic(NamedTuple):
    """What a step does with states."""

    accesses: Sequence[StateAccess]  # for each of the plan's entries
    grants: Sequence[Sequence[int]]  # the slabs of each state that is new to the device


@dataclass(slots=True)
class HeldState:
    """What one request holds. Only `StateKeeper` changes it."""

    key: CacheKey
    length: int  # the tokens that it came with
    planned: int  # the tokens of its source
    wanted: set[int]  # the edges of its prompt, in pages, that are to get a snapshot
    source: Page | None  # what its next step reads: its own state, a snapshot, or zeros
    own: Page | None = None
    drafts: list[Page] = field(default_factory=list)  # a state after each, for one step
    unnamed: tuple[int, Page] | None = None  # a snapshot whose last token the host has yet to see
    of_prompt: list[int] = field(default_factory=list)  # the edges of its snapshots
    of_reply: int = 0  # the edge of the latest


class StateKeeper:
    def __init__(
        self,
        pool: PagePool,
        group: int,
        naming: Naming,
        takes_snapshots: bool,
        keep: Callable[[int, Sequence[bytes]], None],
    ) -> None:
        """`keep` takes the group and names of the snapshots that a host tier should store."""
        self._pool, self._group, self._keep = pool, group, keep
        self._naming, self._page_size = naming, naming.page_size
        self._takes_snapshots = takes_snapshots
        self.snapshots = pool.named[group]
        self._grants: dict[int, Sequence[int]] = {}
        # For the pages of recent prompts, whether prompts fork at their end.
        self._is_fork: LRUCache[bytes, bool] = LRUCache(_NOTED_PAGES)

    def note(self, key: CacheKey, count: int) -> None:
        """Hear of a prompt as it arrives, so that one ahead takes a snapshot at their fork."""
        names = key.name_pages(count, self._naming)[:count]
        common = len(list(takewhile(self._is_fork.__contains__, names)))
        self._is_fork.update(dict.fromkeys(names[common:], False))
        if common:
            self._is_fork[names[common - 1]] = True

    def start(self, key: CacheKey, length: int, hit: int, matched: int) -> HeldState:
        """Begin after `hit` pages. Attention has `matched` pages, so another prompt forks there."""
        ends = ((length - tail) // self._page_size for tail in (1, _PROMPT_TAIL))
        wanted = {edge for edge in (matched, *ends) if edge > hit and self._takes_snapshots}
        source = self.snapshots[key.names[hit - 1]] if hit else None
        if source:
            self._pool.hold([source])
            self._grants[source.slabs[0]] = source.slabs  # It may have come from the host.
        return HeldState(
            key, length, hit * self._page_size, wanted, source, of_prompt=[hit] if hit else []
        )

    def ask_for(self, state: HeldState, edge: int) -> bool:
        """Have a request take a snapshot on its way. False if it has passed the place."""
        if is_ahead := edge * self._page_size > state.planned:
            state.wanted.add(edge)
        return is_ahead

    def reserve(self, state: HeldState) -> None:
        """The pool must have room for the request's own state, if it has none."""
        state.own = state.own or self._allocate()

    def reserve_drafts(self, state: HeldState, end: int, count: int) -> bool:
        """While drafts are in flight, the host does not know a request's exact length.

        It must know which step ends at an edge, so drafts stop two tokens short of one.
        """
        pages = (len(state.key.tokens) - 1) // self._page_size, (end + 1) // self._page_size
        if (self._takes_snapshots and pages[0] != pages[1]) or not self._pool.fits(
            self._group, count
        ):
            return False
        state.drafts = [self._allocate() for _ in range(count)]
        return True

    def plan(self, steps: Sequence[tuple[HeldState, int, int]]) -> StateTraffic:
        """Take each request with the tokens that it has before the step, and after it.

        A step's requests run side by side. So what one reads is let go, and what one writes is
        named, only when all have their states.
        """
        finished: list[Page] = []
        taken: list[tuple[HeldState, int, Page]] = []
        accesses = [self._advance(*step, finished, taken) for step in steps]
        for state, edge, snapshot in taken:
            self._name_last(state)
            if state.unnamed:  # Only tiny pages fill faster than the host sees their tokens.
                finished.append(state.unnamed[1])
            state.unnamed = edge, snapshot
        for state, _, _ in steps:
            if state.unnamed:
                self._name_last(state)
        self._pool.release(finished)
        grants, self._grants = list(self._grants.values()), {}
        return StateTraffic(accesses, grants)

    def release(self, state: HeldState) -> None:
        """Its snapshots count as used now, and so last as long as its pages."""
        self._name_last(state)
        held = [state.own, state.source if state.source is not state.own else None]
        self._pool.release(filter(None, [*held, state.unnamed and state.unnamed[1]]))
        edges = [edge for edge in (*state.of_prompt, state.of_reply) if edge]
        for edge in edges:
            self._touch(state, edge, evict_first=False)
        self._keep(self._group, [state.key.names[edge - 1] for edge in edges])

    def _advance(
        self,
        state: HeldState,
        start: int,
        end: int,
        finished: list[Page],
        taken: list[tuple[HeldState, int, Page]],
    ) -> StateAccess:
        assert state.own is not None
        source, state.source, state.planned = state.source, state.own, end
        if source is not None and source is not state.own:
            finished.append(source)
        saves, last = [], end - start - len(state.drafts)
        for edge in range(start // self._page_size + 1, end // self._page_size + 1):
            if self._wants(state, edge) and self._pool.fits(self._group, 1):
                taken.append((state, edge, snapshot := self._allocate()))
                saves.append((edge * self._page_size - start, snapshot.slabs[0]))
                if edge * self._page_size == end:
                    self._pool.hold([snapshot])
                    state.source = snapshot
        if state.source is state.own:
            saves += enumerate([page.slabs[0] for page in (state.own, *state.drafts)], last)
        finished += state.drafts
        state.drafts = []
        return StateAccess(NO_STATE if source is None else source.slabs[0], saves)

    def _wants(self, state: HeldState, edge: int) -> bool:
        """Any edge of a reply may prove to be its last."""
        if edge * self._page_size >= state.length:
            return self._takes_snapshots
        return edge in state.wanted or any(map(self._is_fork.get, state.key.names[edge - 1 : edge]))

    def _name_last(self, state: HeldState) -> None:
        if state.unnamed is None or state.unnamed[0] > state.key.nameable_pages(self._naming):
            return
        (edge, snapshot), state.unnamed = state.unnamed, None
        names = state.key.name_pages(edge, self._naming)
        self._pool.publish(snapshot, names[edge - 1])
        self._pool.release([snapshot])
        if edge * self._page_size <= state.length:
            state.of_prompt.append(edge)
            self._keep(self._group, [names[edge - 1]])  # It may be evicted before the reply ends.
        else:
            self._touch(state, state.of_reply, evict_first=True)
            state.of_reply = edge

    def _touch(self, state: HeldState, edge: int, evict_first: bool) -> None:
        if edge and (snapshot := self.snapshots.get(state.key.names[edge - 1])):
            self._pool.touch(snapshot, evict_first=evict_first)

    def _allocate(self) -> Page:
        [page] = self._pool.allocate(self._group, 1)
        self._grants[page.slabs[0]] = page.slabs
        return page
