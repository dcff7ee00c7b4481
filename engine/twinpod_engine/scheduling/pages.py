"""The KV cache's pages, and the radix tree that finds them again by their tokens."""

from array import array
from collections import OrderedDict

# A page's place in the tree: the page before it, or the salt for a first page, and its token ids.
Edge = tuple[int | str, bytes]


class PagePool:
    """A page is *free*, *held* by one or more requests, or *idle*: in the tree but not held.

    Whoever holds a page of the tree holds its ancestors, and releases from the last page back. So
    a page turns idle before its parent, the oldest idle page is always a leaf, and a page's number
    can stand for its whole prefix.
    """

    def __init__(self, page_count: int, page_size: int) -> None:
        self.page_count = page_count
        self.page_size = page_size
        self._free = list(reversed(range(page_count)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._holders = [0] * page_count
        self._page_at: dict[Edge, int] = {}
        self._edge_of: dict[int, Edge] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def find(self, salt: str, tokens: "array[int]", length: int) -> list[int]:
        """Give the pages in the tree that spell the longest prefix of `tokens[:length]`."""
        pages: list[int] = []
        for index in range(length // self.page_size):
            page = self._page_at.get(self._edge(salt, tokens, pages, index))
            if page is None:
                break
            pages.append(page)
        return pages

    def count_idle(self, pages: list[int]) -> int:
        return len(self._idle.keys() & pages)

    def hold(self, pages: list[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._idle.pop(page, None)

    def allocate(self, count: int) -> list[int]:
        """Hold `count` of the available pages, evicting the least recently used if need be."""
        while len(self._free) < count:
            page, _ = self._idle.popitem(last=False)
            del self._page_at[self._edge_of.pop(page)]
            self._free.append(page)
        pages = [self._free.pop() for _ in range(count)]
        self.hold(pages)
        return pages

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] > 0:
                continue
            if page in self._edge_of:
                self._idle[page] = None
            else:
                self._free.append(page)

    def publish(
        self, salt: str, tokens: "array[int]", pages: list[int], published: int, length: int
    ) -> int:
        """Put the full pages of `tokens[:length]` in the tree, after the `published` already in it.

        Stops where the tree has another page with the same tokens. Gives the new count.
        """
        for index in range(published, length // self.page_size):
            edge = self._edge(salt, tokens, pages, index)
            if edge in self._page_at:
                break
            self._page_at[edge], self._edge_of[pages[index]] = pages[index], edge
            published += 1
        return published

    def retire(
        self, salt: str, tokens: "array[int]", pages: list[int], published: int, length: int
    ) -> None:
        """Release the pages, leaving all of `tokens[:length]` in the tree."""
        pages = pages.copy()
        full = length // self.page_size
        while (published := self.publish(salt, tokens, pages, published, length)) < full:
            twin = self._page_at[self._edge(salt, tokens, pages, published)]
            self.hold([twin])
            self.release([pages[published]])
            pages[published] = twin
            published += 1
        self.release(pages)

    def _edge(self, salt: str, tokens: "array[int]", pages: list[int], index: int) -> Edge:
        start = index * self.page_size
        return pages[index - 1] if index else salt, tokens[start : start + self.page_size].tobytes()
