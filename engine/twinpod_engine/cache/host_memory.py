"""The host tier's memory, and the copies between it and the device.

On a GPU each direction has a stream of its own, so copies run beside the steps and each other.
"""

import logging
import mmap
import weakref
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import takewhile

import torch
from torch import Tensor

from twinpod_engine.cache.host_tier import Batches, Copies, CopyProgress

_BLOCK_BYTES = 2**26  # Other calls to CUDA can wait while a block is pinned.
_PINNING_THREADS = 4

logger = logging.getLogger(__name__)


class _Direction:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._events: deque[torch.cuda.Event] = deque()  # of the batches after the confirmed ones
        self._confirmed = self._begun = 0

    @property
    def done(self) -> int:
        return self._begun - sum(not event.query() for event in reversed(self._events))

    def confirm(self, count: int) -> None:
        for _ in range(count - self._confirmed if self._stream else 0):
            torch.cuda.current_stream().wait_event(self._events.popleft())
        self._confirmed = count

    def begin(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        self._begun += 1
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for source, destination in pairs:
                destination.copy_(source, non_blocking=True)
        if self._stream:
            self._events.append(self._stream.record_event())


class HostMemory:
    """Its slabs are numbered from 1, as the device's are. They come in blocks."""

    def __init__(self, device_slabs: Tensor) -> None:
        self._device, slab_bytes = device_slabs, device_slabs.shape[1]
        self._block_slabs = max(_BLOCK_BYTES // slab_bytes, 1)
        self._block_bytes = self._block_slabs * slab_bytes
        self._blocks: list[Future[Tensor]] = []
        self._ready_blocks = 0
        self._loads, self._stores = _Direction(device_slabs.device), _Direction(device_slabs.device)

    @property
    def progress(self) -> CopyProgress:
        blocks = self._blocks
        while self._ready_blocks < len(blocks) and blocks[self._ready_blocks].done():
            if error := blocks[self._ready_blocks].exception():
                logger.error("The host tier gets only a part of its memory: %s", error)
                del blocks[self._ready_blocks :]
            else:
                self._ready_blocks += 1
        done = Batches(self._loads.done, self._stores.done)
        return CopyProgress(done, self._ready_blocks * self._block_slabs)

    def allocate(self, size: int) -> None:
        """Pinning takes a second for 12 GB, so the engine serves meanwhile, with what it has."""
        threads = ThreadPoolExecutor(_PINNING_THREADS, thread_name_prefix="pinning")
        count = size and max(size // self._block_bytes, 1)
        self._blocks = [threads.submit(self._new_block) for _ in range(count)]
        if count:
            threads.submit(self._announce, self._blocks[:])
        threads.shutdown(wait=not self._device.is_cuda)

    def copy(self, copies: Copies) -> None:
        self._loads.confirm(copies.done.loads)
        self._stores.confirm(copies.done.stores)
        if copies.loads:
            self._loads.begin((self._slab(a), self._device[b]) for a, b in copies.loads)
        if copies.stores:
            self._stores.begin((self._device[a], self._slab(b)) for a, b in copies.stores)

    def _announce(self, blocks: Iterable[Future[Tensor]]) -> None:
        usable = takewhile(lambda block: not block.exception(), blocks)
        size = sum(block.result().nbytes for block in usable)
        logger.info("The host tier holds %.1f GiB", size / 2**30)

    def _slab(self, number: int) -> Tensor:
        """Only a rank whose pinning lags behind the first's can have to wait."""
        block, place = divmod(number - 1, self._block_slabs)
        return self._blocks[block].result()[place]

    def _new_block(self) -> Tensor:
        memory = mmap.mmap(-1, self._block_bytes, mmap.MAP_PRIVATE)
        block = torch.frombuffer(memory, dtype=torch.uint8).view(self._block_slabs, -1)
        if self._device.is_cuda:
            with torch.cuda.device(self._device.device):
                _pin(block, memory)
        return block


def _pin(block: Tensor, memory: mmap.mmap) -> None:
    """CUDA holds a lock while it pins. Huge pages that are already there make that short."""
    with suppress(OSError):  # The kernel may have none.
        memory.madvise(mmap.MADV_HUGEPAGE)
    address = block.zero_().data_ptr()
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, block.nbytes, 0))
    weakref.finalize(block, _unpin, address, memory).atexit = False


def _unpin(address: int, memory: mmap.mmap) -> None:
    """`memory` is passed only to keep it mapped until CUDA has unpinned it."""
    torch.cuda.cudart().cudaHostUnregister(address)
