"""The books of the cache's second tier, in host memory: which pages it has, and which are moving.

Pages are *stored* in the background while the device still has them, so an eviction never waits. A
hit *loads* those that the device has lost. Both ends of a copy are held until it is done.
"""

from collections import ChainMap, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from twinpod_engine.cache.pool import Page, PagePool

_MOST_STORED_AT_ONCE = 256  # slabs, since each costs the host a call
_MOST_LOADED_AT_ONCE = 768  # slabs in two batches or more. With 1,024 queued, CUDA's calls block.
_MOST_LOADING_BYTES = 2**32  # PCIe is busy with these for several steps.


class Batches(NamedTuple):
    """A count of batches of copies, for each direction. Each direction's end in order."""

    loads: int = 0
    stores: int = 0


class Copies(NamedTuple):
    """Slabs to copy, each from and to, once the steps that have been launched are done."""

    loads: Sequence[tuple[int, int]]
    stores: Sequence[tuple[int, int]]
    done: Batches  # Later steps and copies count on these. A rank that lags must wait for them.


class CopyProgress(NamedTuple):
    done: Batches
    host_slab_count: int  # those that are ready for use


class _Move(NamedTuple):
    name: bytes
    device: Page
    host: Page


class HostTier:
    def __init__(self, device: PagePool, slab_bytes: int) -> None:
        self._device, self._host = device, PagePool(0, device.page_slabs)
        # For each group, the pages of both tiers.
        self.named = [ChainMap(*both) for both in zip(device.named, self._host.named, strict=True)]
        self.stored_slab_count = self.loaded_slab_count = 0  # since the start
        self._requested_slab_count = 0  # those that are loaded, or on their way
        self._most_loading = min(_MOST_LOADING_BYTES // slab_bytes, 2 * _MOST_LOADED_AT_ONCE)
        self._done = self._told = Batches()
        self._loads: deque[list[_Move]] = deque()  # the batches under way
        self._stores: deque[list[_Move]] = deque()
        self._next_loads: deque[_Move] = deque()
        # Pages are loaded in order. A ticket is what `loaded_slab_count` will be once one has come.
        self._tickets: dict[Page, int] = {}
        self._storing: set[tuple[int, bytes]] = set()
        # The pages to store. The newest may be filled by a step that is planned, but not launched.
        self._due: dict[Page, bytes] = {}
        self._newest: dict[Page, bytes] = {}

    @property
    def busy(self) -> bool:
        return bool(self._loads or self._stores or self._next_loads or self._due or self._newest)

    def keep(self, group: int, names: Iterable[bytes]) -> None:
        """Store these pages of the device soon. Those that the host has count as used, in order.

        After a reset, a page can be on its way from the host, and the host no longer know its name.
        """
        stored = self._host.named[group]
        for name in names:
            if page := stored.get(name):
                self._host.touch(page)
            elif (page := self._device.named[group].get(name)) and page not in self._tickets:
                self._newest[page] = name

    def is_too_busy_for(self, name: bytes | None) -> bool:
        """Whether this page would have to be loaded, behind enough others to keep the bus busy."""
        return self._requested_slab_count - self.loaded_slab_count > self._most_loading and any(
            name in stored and name not in present
            for stored, present in zip(self._host.named, self._device.named, strict=True)
        )

    def restore(self, wanted: Sequence[tuple[int, bytes]]) -> int:
        """Give each page a place on the device, which has room. Give the ticket to wait for."""
        present = [page for group, name in wanted if (page := self._device.named[group].get(name))]
        self._device.hold(present)
        ticket = max((self._tickets.get(page, 0) for page in present), default=0)
        for group, name in reversed(wanted):
            if name not in self._device.named[group]:
                [page], host = self._device.allocate(group, 1), self._host.named[group][name]
                self._device.publish(page, name)
                self._host.hold([host])
                self._next_loads.append(_Move(name, page, host))
                self._requested_slab_count += len(page.slabs)
                self._tickets[page] = ticket = self._requested_slab_count
        self._device.release(present)
        return ticket

    def forget_names(self) -> None:
        """Stores that are under way will come to nothing."""
        self._host.forget_names()
        self._storing.clear()

    def has_arrived(self, ticket: int) -> bool:
        return ticket <= self.loaded_slab_count

    def take_copies(self) -> Copies | None:
        """Call it after each attempt at a plan, and before that plan is launched."""
        loads, stores = self._begin_loads(), self._begin_stores()
        self._due |= self._newest
        self._newest = {}
        if not (loads or stores or self._told != self._done):
            return None
        for batches, batch in ((self._loads, loads), (self._stores, stores)):
            if batch:
                batches.append(batch)
        self._told = self._done
        return Copies(
            [pair for m in loads for pair in zip(m.host.slabs, m.device.slabs, strict=True)],
            [pair for m in stores for pair in zip(m.device.slabs, m.host.slabs, strict=True)],
            self._done,
        )

    def commit(self, progress: CopyProgress) -> None:
        self._host.grow(progress.host_slab_count)
        for _ in range(progress.done.loads - self._done.loads):
            for _, device, host in self._loads.popleft():
                self.loaded_slab_count = self._tickets.pop(device)
                self._let_go(device, host)
        for _ in range(progress.done.stores - self._done.stores):
            for name, device, host in reversed(self._stores.popleft()):
                if (host.group, name) in self._storing:
                    self._storing.remove((host.group, name))
                    self._host.publish(host, name)
                self.stored_slab_count += len(host.slabs)
                self._let_go(device, host)
        self._done = progress.done

    def _begin_loads(self) -> list[_Move]:
        moves: list[_Move] = []
        under_way = sum(len(move.host.slabs) for batch in self._loads for move in batch)
        room = min(_MOST_LOADED_AT_ONCE - under_way, _MOST_LOADED_AT_ONCE // 2)
        while self._next_loads and room > 0:
            moves.append(self._next_loads.popleft())
            room -= len(moves[-1].host.slabs)
        return moves

    def _begin_stores(self) -> list[_Move]:
        """Copies hold at most half of the idle memory, so that they cause no preemption."""
        moves: list[_Move] = []
        slab_count, least = 0, self._device.available // 2
        for page, name in list(self._due.items()):
            group = page.group
            is_new = name not in self._host.named[group] and (group, name) not in self._storing
            if is_new and self._device.named[group].get(name) is page and self._host.fits(group, 1):
                is_tight = page.holders == 0 and self._device.available - len(page.slabs) < least
                if slab_count >= _MOST_STORED_AT_ONCE or (is_tight and (moves or self._stores)):
                    break
                self._device.hold([page])
                self._storing.add((group, name))
                moves.append(_Move(name, page, *self._host.allocate(group, 1)))
                slab_count += len(page.slabs)
            del self._due[page]
        return moves

    def _let_go(self, device: Page, host: Page) -> None:
        self._device.release([device])
        self._host.release([host])
