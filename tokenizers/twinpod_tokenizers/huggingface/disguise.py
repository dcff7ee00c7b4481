"""Tells the special tokens that a chat template writes from those that a chat's content spells."""

from collections.abc import Mapping

from twinpod_tokenizers.spellings import SpellingFinder

_FIRST_SURROGATE = 0xD800


class Disguise:
    """Swaps each character that opens or closes a spelling, such as `<` and `>`, for a stand-in.

    Disguised content can neither begin nor end a spelling, however a template cuts or joins it.
    The stand-ins are lone surrogates, which no prompt holds, so the swap is undone exactly.
    """

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        edges = {spelling[index] for spelling in special_tokens for index in (0, -1)}
        self._stand_ins = {
            edge: chr(code) for code, edge in enumerate(sorted(edges), _FIRST_SURROGATE)
        }
        self._originals = {stand_in: edge for edge, stand_in in self._stand_ins.items()}
        self._spellings = SpellingFinder(special_tokens)

    def apply(self, text: str) -> str:
        return _swap(text, self._stand_ins)

    def split(self, rendered: str) -> list[str | int]:
        """A rendered chat as the special ids that it spells, and the undisguised text between."""
        return [
            _swap(run, self._originals) if special_id is None else special_id
            for run, special_id in self._spellings.split(rendered)
        ]


def _swap(text: str, replacements: Mapping[str, str]) -> str:
    # There are only a few, and `str.translate` is a hundred times slower outside ASCII.
    for old, new in replacements.items():
        text = text.replace(old, new)
    return text
