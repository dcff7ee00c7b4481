"""The cursor that a parser moves over a reply, and what the parser has found there.

A parser is a generator. It looks at `reader.next`, and a bare `yield` moves on, which waits for
the model if need be. So it reads as if the whole reply were there, and how the reply is cut into
tokens cannot change what it finds.
"""

from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from twinpod_tokenizers.call_ids import new_call_id

Result = TypeVar("Result")
Reading: TypeAlias = Generator[None, None, Result]
Sink = Callable[[str], object]


@dataclass(slots=True)
class CallDelta:
    """What is new in one tool call. Its first delta has the id and the name."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass(frozen=True, slots=True)
class Findings:
    text: str
    reasoning: str = ""
    calls: Sequence[CallDelta] = ()


class Reader:
    def __init__(
        self, control_markers: Collection[str], tool_names: Collection[str], most_calls: int | None
    ) -> None:
        self.next = ""
        """One character, or one of the parser's markers, or nothing at the end of the reply."""
        self.tool_names = tool_names
        self.call_count = 0
        self.overran = False
        """Whether the reply has begun a call beyond the most allowed."""

        self._control_markers = control_markers
        self._most_calls = most_calls
        self._kept: list[str] | None = None
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[tuple[CallDelta, list[str]]] = []
        self._spaces: list[str] = []  # They end the answer so far, and may yet lead up to a call.
        self._has_spoken = self._has_thought = False

    @property
    def text(self) -> str:
        """`next` as text. A marker that came as a control token has none."""
        return "" if self.next in self._control_markers else self.next

    @property
    def may_be_calling(self) -> bool:
        return self._kept is not None or self.call_count > 0

    def skip_spaces(self) -> Reading[None]:
        while self.next.isspace():
            yield

    def read_until(self, markers: Collection[str], sink: Sink) -> Reading[None]:
        while self.next and self.next not in markers:
            sink(self.text)
            yield

    def read_json(self, sink: Sink) -> Reading[None]:
        """Read one JSON value, without checking it. A marker outside its strings cuts it short."""
        depth, quoted, escaped = 0, False, False
        while self.text and (quoted or len(self.next) == 1):
            letter = self.next
            if depth == 0 and not quoted and letter in ",]}":
                return
            sink(letter)
            yield
            if quoted:
                quoted, escaped = escaped or letter != '"', not escaped and letter == "\\"
            elif letter == '"':
                quoted = True
            else:
                depth += (letter in "[{") - (letter in "]}")
            if depth == 0 and not quoted and letter in '"]}':
                return

    def say(self, text: str) -> None:
        """Add to the answer. Spaces that only set off reasoning or a call are left out."""
        if body := text.rstrip():
            spaced = "".join(self._spaces) + body
            follows_more = not self._has_spoken and (self._has_thought or self.call_count)
            self._text.append(spaced.lstrip() if follows_more else spaced)
            self._spaces.clear()
            self._has_spoken = True
        self._spaces.append(text[len(body) :])

    def think(self, text: str) -> None:
        self._has_thought = True
        self._reasoning.append(text)

    def begin_call(self, name: str) -> None:
        self._kept = None
        if self.call_count == self._most_calls:
            self.overran = True
        else:
            self._calls.append((CallDelta(self.call_count, new_call_id(), name), []))
            self.call_count += 1

    def add_arguments(self, text: str) -> None:
        if self.overran:
            return
        if not self._calls:
            self._calls.append((CallDelta(self.call_count - 1), []))
        self._calls[-1][1].append(text)

    def keep(self) -> None:
        """Remember what is read from here on, until a call begins."""
        self._kept = []

    def give_back(self) -> None:
        """What was kept is no call after all, so it is part of the answer."""
        self.say("".join(self._kept or ()))
        self._kept = None

    def move_to(self, following: str) -> None:
        if self._kept is not None:
            self._kept.append(self.text)
        self.next = following

    def close(self) -> None:
        if not self.call_count and (self._has_spoken or not self._has_thought):
            self._text += self._spaces

    def take(self) -> Findings:
        """Hand over what has been found since the last time."""
        for call, pieces in self._calls:
            call.arguments = "".join(pieces)
        calls = [call for call, _ in self._calls]
        findings = Findings("".join(self._text), "".join(self._reasoning), calls)
        self._text, self._reasoning, self._calls = [], [], []
        return findings
