"""The books of pages on their way between engines. A transfer is a prefetch into the prefix cache.

The lender holds its pages while the borrower reads them into unnamed ones. Those are published
last, as idle pages, and a request then finds them by a plain hit. The scheduler knows none of this.
"""

from array import array
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

from twinpod_engine.api.commands import (
    Command,
    CommandResult,
    EndTransfer,
    LendPages,
    NamePages,
    ReadPages,
    StepCounts,
    TransferCommand,
)
from twinpod_engine.api.errors import FieldError, first_sentence
from twinpod_engine.api.submission import Generation, Submission
from twinpod_engine.api.transfers import Loan, Prefix, Region
from twinpod_engine.api.virtual_tokens import with_virtual_tokens
from twinpod_engine.cache.kv_cache import KVCache
from twinpod_engine.cache.names import CacheKey
from twinpod_engine.cache.pool import Page


class Mover(Protocol):
    @property
    def region(self) -> Region: ...

    def expect_readers(self, expected: bool, /) -> None: ...

    def read(self, source: Region, slabs: Sequence[tuple[int, int]], /) -> Future[None]:
        """Copy slabs, each from and to. Until the future is done, any may still be written."""


@dataclass(slots=True)
class _Lent:
    pages: list[Page]
    loan: Loan
    after_step: int  # the last that may fill them
    ticket: int  # of the last of them that comes from the host tier


@dataclass(slots=True)
class _Borrowed:
    pages: list[tuple[Page, bytes]]  # with their names; those that were here already too
    slabs: list[tuple[int, int]]
    source: Region
    after_step: int  # the last that may use the slabs for their former pages
    reading: Future[None] | None = None


class PageTransfers:
    def __init__(self, cache: KVCache, layout_digest: str, mover: Mover) -> None:
        self._cache, self._pool = cache, cache.pool
        self._layout_digest = layout_digest
        self._mover = mover
        self._commands: deque[TransferCommand] = deque()
        # By the id of the command that began each.
        self._lent: dict[int, _Lent] = {}
        self._borrowed: dict[int, _Borrowed] = {}
        self._unanswered: set[int] = set()
        self._abandoned: list[_Borrowed] = []  # ended, but NIXL could still write to their slabs
        self._results: list[CommandResult] = []

    @property
    def busy(self) -> bool:
        return bool(self._commands or self._unanswered or self._results)

    def takes(self, command: Command) -> bool:
        return isinstance(command, TransferCommand)

    def enqueue(self, command: TransferCommand) -> None:
        """A read ends at once, so that a submission which follows finds its pages."""
        if isinstance(command, EndTransfer) and command.begun_by in self._borrowed:
            self._end(command)
        else:
            self._commands.append(command)

    def apply_ready(self, steps: StepCounts) -> list[CommandResult]:
        self._release_abandoned()
        while self._commands:
            command = self._commands.popleft()
            try:
                self._begin(command, steps.planned)
            except FieldError as error:
                self._results.append(CommandResult(command.id, error))
        for id in list(self._unanswered):
            advance = self._advance_loan if id in self._lent else self._advance_read
            if result := advance(id, steps.ended):
                self._unanswered.remove(id)
                self._results.append(result)
        self._mover.expect_readers(bool(self._lent))
        self._cache.transfer_count = len(self._lent) + len(self._borrowed) + len(self._abandoned)
        results, self._results = self._results, []
        return results

    def _begin(self, command: TransferCommand, last_step: int) -> None:
        match command:
            case NamePages(id=id, submission=submission):
                self._results.append(CommandResult(id, answer=self._prefix_of(submission)))
            case LendPages(id=id, names=names):
                self._lent[id] = self._lend(names, last_step)
                self._unanswered.add(id)
            case ReadPages(id=id, names=names, loan=loan):
                self._borrowed[id] = self._borrow(names[: loan.page_count], loan, last_step)
                self._unanswered.add(id)
            case EndTransfer():
                self._end(command)

    def _prefix_of(self, submission: Submission) -> Prefix:
        submission, task = with_virtual_tokens(submission), submission.task
        tokens = array("i", submission.prompt)
        tokens.extend(task.generated if isinstance(task, Generation) else ())
        key = CacheKey(submission.cache_salt, tokens, submission.images, submission.adapter)
        names = self._cache.name_pages(key, max(len(tokens) - 1, 0))
        hit, _ = self._cache.match(names)
        return Prefix(names, hit * self._cache.page_size, hit == len(names))

    def _lend(self, names: Sequence[bytes], last_step: int) -> _Lent:
        hit, _ = self._cache.match(names)
        if not hit:
            raise FieldError("pages", "are not in the lender's cache")
        needed, ticket = self._cache.needed_for(names[:hit]), 0
        if host := self._cache.host:
            self._check_room(needed)
            ticket = host.restore(needed)
        pages = [self._pool.named[group][name] for group, name in needed]
        self._pool.hold(pages)
        slabs = [slab for page in pages for slab in page.slabs]
        return _Lent(
            pages, Loan(hit, slabs, self._layout_digest, self._mover.region), last_step, ticket
        )

    def _borrow(self, names: Sequence[bytes], loan: Loan, last_step: int) -> _Borrowed:
        pool, needed = self._pool, self._cache.needed_for(names)
        slab_count = sum(pool.page_slabs[group] for group, _ in needed)
        if loan.layout_digest != self._layout_digest or len(loan.slabs) != slab_count:
            raise FieldError("pages", "have another layout")
        self._check_room(needed)
        # So that reads which never end leave room for requests.
        taken = sum(len(each.slabs) for each in (*self._borrowed.values(), *self._abandoned))
        if taken > self._cache.slab_count // 2:
            raise FieldError("pages", "find half of the cache taken by other transfers")
        present = [pool.named[group].get(name) for group, name in needed]
        pool.hold(filter(None, present))
        borrowed, lent_slabs = _Borrowed([], [], loan.region, last_step), iter(loan.slabs)
        for (group, name), page in zip(needed, present, strict=True):
            sources = list(islice(lent_slabs, pool.page_slabs[group]))
            if page is None:
                [page] = pool.allocate(group, 1)
                borrowed.slabs += zip(sources, page.slabs, strict=True)
            borrowed.pages.append((page, name))
        return borrowed

    def _check_room(self, needed: Sequence[tuple[int, bytes]]) -> None:
        pool = self._pool
        pages = ((group, pool.named[group].get(name)) for group, name in needed)
        unheld = [group for group, page in pages if page is None or page.holders == 0]
        if sum(pool.page_slabs[group] for group in unheld) > pool.available:
            raise FieldError("pages", "find no room")

    def _advance_loan(self, id: int, ended: int) -> CommandResult | None:
        lent, host = self._lent[id], self._cache.host
        if ended < lent.after_step or (host and not host.has_arrived(lent.ticket)):
            return None
        return CommandResult(id, answer=lent.loan)

    def _advance_read(self, id: int, ended: int) -> CommandResult | None:
        borrowed = self._borrowed[id]
        if not borrowed.slabs:
            return CommandResult(id, answer=0)
        if borrowed.reading is None and ended >= borrowed.after_step:
            borrowed.reading = self._mover.read(borrowed.source, borrowed.slabs)
        if borrowed.reading is None or not borrowed.reading.done():
            return None
        if isinstance(error := borrowed.reading.exception(), Exception):
            self._release(self._borrowed.pop(id))
            return CommandResult(id, FieldError("pages", f"were not read: {first_sentence(error)}"))
        return CommandResult(id, answer=len(borrowed.slabs) * self._cache.slab_bytes)

    def _end(self, command: EndTransfer) -> None:
        id, publishes = command.begun_by, command.publishes
        self._results.append(CommandResult(command.id))
        if is_early := id in self._unanswered:
            self._unanswered.remove(id)
            self._results.append(CommandResult(id, FieldError("pages", "are no longer wanted")))
        if lent := self._lent.pop(id, None):
            self._pool.release(reversed(lent.pages))
        elif borrowed := self._borrowed.pop(id, None):
            for page, name in borrowed.pages if publishes and not is_early else ():
                self._pool.publish(page, name)
            self._abandoned.append(borrowed)
            self._release_abandoned()

    def _release_abandoned(self) -> None:
        abandoned, self._abandoned = self._abandoned, []
        for borrowed in abandoned:
            if borrowed.reading is None or borrowed.reading.done():
                self._release(borrowed)
            else:
                self._abandoned.append(borrowed)

    def _release(self, borrowed: _Borrowed) -> None:
        self._pool.release(page for page, _ in reversed(borrowed.pages))
