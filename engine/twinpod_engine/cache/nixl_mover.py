"""Reads other engines' slabs into this one's, through NIXL.

One thread makes every call, so a peer that does not answer cannot hold up a step. It also drives
UCX, whose readers over TCP need the lender's help: NIXL's own thread for that spins while idle.
"""

import logging
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, NoReturn
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor

from twinpod_engine.api.errors import StartError, first_sentence
from twinpod_engine.api.transfers import Region

_BUSY_POLL_SECONDS = 0.0005
_IDLE_POLL_SECONDS = 0.1  # A read can outlast its loan, and its reader waits for its end.


class _Read(NamedTuple):
    source: Region
    slabs: Sequence[tuple[int, int]]
    done: Future[None]


class NixlMover:
    def __init__(self, slabs: Tensor) -> None:
        if slabs.is_cuda:  # Without NVLink, UCX would read over TCP even within one machine.
            os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        try:
            from nixl import nixl_agent, nixl_agent_config

            logging.getLogger("nixl").setLevel(logging.WARNING)
            config = nixl_agent_config(enable_prog_thread=False, backends=["UCX"])
            self._agent = nixl_agent(uuid4().hex, config)
            self._agent.register_memory(slabs)
        except Exception as error:  # NIXL's errors have no base class of their own.
            raise StartError(f"NIXL does not start: {first_sentence(error)}") from error
        self._slabs = slabs
        self.region = Region(
            agent_metadata=self._agent.get_agent_metadata(),
            memory_type="VRAM" if slabs.is_cuda else "DRAM",
            device=max(slabs.get_device(), 0),
            address=slabs.data_ptr(),
        )
        self._peers: dict[bytes, bytes] = {}  # each agent's name, by its metadata
        self._orders: SimpleQueue[_Read | None] = SimpleQueue()
        self._reads: dict[Any, _Read] = {}  # by NIXL's handle
        self._expects_readers = False
        threading.Thread(target=self._run, name="nixl", daemon=True).start()

    def expect_readers(self, expected: bool) -> None:
        if expected != self._expects_readers:
            self._expects_readers = expected
            self._orders.put(None)

    def read(self, source: Region, slabs: Sequence[tuple[int, int]]) -> Future[None]:
        self._orders.put(read := _Read(source, slabs, Future()))
        return read.done

    def _run(self) -> NoReturn:
        if self._slabs.is_cuda:
            torch.cuda.set_device(self._slabs.device)
        while True:
            is_busy = self._reads or self._expects_readers
            pause = _BUSY_POLL_SECONDS if is_busy else _IDLE_POLL_SECONDS
            with suppress(Empty):
                if read := self._orders.get(timeout=pause):
                    self._begin(read)
            self._agent.get_new_notifs()  # There are none, but asking drives UCX.
            for handle in list(self._reads):
                self._check(handle)

    def _begin(self, read: _Read) -> None:
        agent, metadata = self._agent, read.source.agent_metadata
        sources, destinations = zip(*read.slabs, strict=True)
        try:
            if metadata not in self._peers:
                self._peers[metadata] = agent.add_remote_agent(metadata)
            local = self._describe(self.region, destinations)
            remote = self._describe(read.source, sources)
            handle = agent.initialize_xfer("READ", local, remote, self._peers[metadata])
            agent.transfer(handle)
        except Exception as error:
            self._fail(read, error)
        else:
            self._reads[handle] = read

    def _check(self, handle: Any) -> None:
        try:
            state = self._agent.check_xfer_state(handle)
            if state == "ERR":
                raise ConnectionError("NIXL reports an error")
        except Exception as error:
            self._fail(self._reads.pop(handle), error)
        else:
            if state == "DONE":
                self._reads.pop(handle).done.set_result(None)

    def _fail(self, read: _Read, error: Exception) -> None:
        """NIXL forgets a peer whose connection has failed, so it must be introduced again."""
        self._peers.pop(read.source.agent_metadata, None)
        read.done.set_exception(error.with_traceback(None))

    def _describe(self, region: Region, slabs: Sequence[int]) -> Any:
        size = self._slabs.shape[1]
        rows = [(region.address + slab * size, size, region.device) for slab in slabs]
        return self._agent.get_xfer_descs(np.array(rows, np.uint64), region.memory_type)
