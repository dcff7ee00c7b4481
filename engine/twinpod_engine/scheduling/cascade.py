"""Cascade attention: finds the decoding requests that share a prefix, so that it is read once."""

from collections import defaultdict
from typing import NamedTuple

from twinpod_engine.cache.names import common_length
from twinpod_engine.scheduling.request import Request

# Below these, reading a prefix again costs less than a second attention kernel.
SHORTEST_PREFIX = 128
FEWEST_TOKENS_SAVED = 4096


class Cascade(NamedTuple):
    """Requests that agree in their first `length` tokens."""

    requests: list[Request]
    length: int

    @property
    def tokens_saved(self) -> int:
        return (len(self.requests) - 1) * self.length


def find_cascades(requests: list[Request], page_size: int) -> list[Cascade]:
    """Choose the disjoint cascades that save the most reading."""
    return _cascades_past(requests, max(SHORTEST_PREFIX // page_size - 1, 0), page_size)


def _cascades_past(requests: list[Request], depth: int, page_size: int) -> list[Cascade]:
    """Names are chained, so requests with the same name at `depth` agree on all before it."""
    names = [request.key.names[depth] for request in requests if request.pages.published > depth]
    if len(set(names)) == len(names):
        return []
    branches: dict[bytes, list[Request]] = defaultdict(list)
    for request in requests:
        if request.pages.published > depth:
            branches[request.key.names[depth]].append(request)

    cascades: list[Cascade] = []
    for branch in branches.values():
        if len(branch) == 1:
            continue
        common = _common_pages(branch)
        whole = Cascade(branch, common * page_size)
        parts = _cascades_past(branch, common, page_size)
        if whole.tokens_saved >= max(FEWEST_TOKENS_SAVED, sum(p.tokens_saved for p in parts)):
            parts = [whole]
        cascades += parts
    return cascades


def _common_pages(requests: list[Request]) -> int:
    first, common = requests[0].key.names, min(request.pages.published for request in requests)
    for request in requests:
        if request.key.names[common - 1] != first[common - 1]:
            common = common_length(first, request.key.names, common)
    return common
