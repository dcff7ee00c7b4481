"""Finds where a text spells special tokens."""

import re
from collections.abc import Collection, Iterator, Mapping
from itertools import groupby

# `re` holds the interpreter lock, so it is given a long text this many characters at a time.
_WINDOW = 1 << 16


class SpellingFinder:
    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self._ids = special_tokens
        self._longest = max(map(len, special_tokens), default=0)
        self._pattern = re.compile(_trie_pattern(special_tokens) if special_tokens else "(?!)")

    def split(self, text: str) -> Iterator[tuple[str, int | None]]:
        """The text in order, as spellings with their ids and the runs between them with None."""
        run_start = position = 0
        while position < len(text):
            window_end = position + _WINDOW
            match = self._pattern.search(text, position, window_end + self._longest)
            if match is None or match.start() >= window_end:
                position = window_end
                continue
            if run_start < match.start():
                yield text[run_start : match.start()], None
            yield match[0], self._ids[match[0]]
            run_start = position = match.end()
        if run_start < len(text):
            yield text[run_start:], None


def _trie_pattern(spellings: Collection[str]) -> str:
    """Matches the longest spelling. A flat alternation would try all thousand at every `<`."""
    branches = [
        re.escape(first) + _trie_pattern([spelling[1:] for spelling in group])
        for first, group in groupby(sorted(filter(None, spellings)), key=lambda text: text[0])
    ]
    if "" in spellings:
        branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
