"""Takes a streamed reply apart, into its reasoning, its answer and its tool calls."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from twinpod_tokenizers.prompts import Tool
from twinpod_tokenizers.replies.reader import Findings, Reader, Reading
from twinpod_tokenizers.replies.tool_parser import ToolParser
from twinpod_tokenizers.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplyShape:
    """What one request's replies may hold."""

    vocabulary: Vocabulary
    reasoning_markers: tuple[str, str] | None = None
    starts_in_reasoning: bool = False  # some templates open the reasoning themselves
    tool_parser: ToolParser | None = None
    tools: Sequence[Tool] = ()
    parallel_calls: bool = True


def ends_in_marker(vocabulary: Vocabulary, prompt: Sequence[int], marker: str) -> bool:
    tail = (vocabulary.token_bytes[id] for id in prompt[-len(marker) - 2 :])
    return b"".join(tail).rstrip().endswith(marker.encode())


class ReplyParser:
    """A marker that is a special token is found by its id alone, so no text can pass for it."""

    def __init__(self, shape: ReplyShape) -> None:
        special = shape.vocabulary.special_tokens
        markers = [
            *(shape.reasoning_markers or ()),
            *(shape.tool_parser.markers if shape.tool_parser else ()),
        ]
        self.control_markers: Mapping[int, str] = {special[m]: m for m in markers if m in special}
        self._text_markers = [marker for marker in markers if marker not in special]
        self._held = ""  # the beginning of what may be a marker
        self._reader = Reader(
            control_markers=set(self.control_markers.values()),
            tool_names={tool.name for tool in shape.tools},
            most_calls=None if shape.parallel_calls else 1,
        )
        self._reading = _read_reply(self._reader, shape)

    @property
    def made_calls(self) -> bool:
        return self._reader.call_count > 0

    @property
    def may_be_calling(self) -> bool:
        return self._reader.may_be_calling

    @property
    def done(self) -> bool:
        """Whether the reply has all the calls that it may, and goes on with another."""
        return self._reader.overran

    def push_text(self, text: str) -> None:
        for letter in text:
            self._held += letter
            while self._held and not _begins_any(self._held, self._text_markers):
                self._feed(self._held[0])
                self._held = self._held[1:]
            if self._held in self._text_markers:
                self._feed(self._held)
                self._held = ""

    def push_control(self, token_id: int) -> None:
        self._release_held()
        self._feed(self.control_markers[token_id])

    def close(self) -> None:
        self._release_held()
        self._feed("")
        self._reader.close()

    def take(self) -> Findings:
        return self._reader.take()

    def _release_held(self) -> None:
        for letter in self._held:
            self._feed(letter)
        self._held = ""

    def _feed(self, following: str) -> None:
        if not self._reader.overran:
            self._reader.move_to(following)
            next(self._reading, None)


def _begins_any(text: str, markers: Collection[str]) -> bool:
    return any(marker.startswith(text) for marker in markers)


def _read_reply(reader: Reader, shape: ReplyShape) -> Reading[None]:
    if shape.reasoning_markers:
        yield from _read_reasoning(reader, *shape.reasoning_markers, shape.starts_in_reasoning)
    if shape.tool_parser:
        yield from shape.tool_parser.read(reader)
    yield from reader.read_until((), reader.say)


def _read_reasoning(reader: Reader, opener: str, closer: str, is_open: bool) -> Reading[None]:
    """Reasoning comes first or not at all. Later markers are only talk about reasoning."""
    if not is_open:
        while reader.next.isspace():
            reader.say(reader.next)
            yield
        if reader.next != opener:
            return
        yield
    reader.think("")
    yield from reader.read_until((closer,), reader.think)
    if reader.next:
        yield
