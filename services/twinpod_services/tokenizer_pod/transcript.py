"""One reply's tokens as text, up to any stop string, and taken apart if it is a chat's."""

from collections.abc import Mapping, Sequence

from twinpod_tokenizers.detokenizer import Detokenizer
from twinpod_tokenizers.replies.parsing import ReplyParser
from twinpod_tokenizers.replies.reader import Findings
from twinpod_tokenizers.stop_strings import StopMatcher


class _PlainText:
    """Stands in for a parser where there is nothing to find, at no cost for each character."""

    control_markers: Mapping[int, str] = {}
    made_calls = may_be_calling = done = False

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self.push_text = self._pieces.append

    def push_control(self, token_id: int) -> None:
        raise AssertionError("plain text has no markers")

    def close(self) -> None:
        pass

    def take(self) -> Findings:
        text = "".join(self._pieces)
        self._pieces.clear()
        return Findings(text)


class Transcript:
    def __init__(
        self, detokenizer: Detokenizer, stop: Sequence[str], parser: ReplyParser | None
    ) -> None:
        self.stopped = False
        """Whether the text has ended the reply: with a stop string, or a call too many."""
        self._detokenizer = detokenizer
        self._matcher = StopMatcher(stop)
        self._parser = parser or _PlainText()
        self._goes_by_letter = bool(parser and stop)  # so that the parser sees a call begin

    @property
    def made_calls(self) -> bool:
        return self._parser.made_calls

    def push(self, token_id: int, may_stop: bool) -> None:
        if token_id in self._parser.control_markers:
            self._end_run(may_stop)
            if not self.stopped:
                self._parser.push_control(token_id)
                self.stopped = self._parser.done
        else:
            self._push_text(self._detokenizer.push((token_id,)), may_stop)

    def close(self, may_stop: bool) -> None:
        if not self.stopped:
            self._end_run(may_stop)
        self._parser.close()

    def take(self) -> Findings:
        return self._parser.take()

    def _push_text(self, text: str, may_stop: bool) -> None:
        """A stop string would leave a call broken, so none applies once a call has begun."""
        for piece in text if self._goes_by_letter else (text,):
            piece, matched = self._matcher.push(piece, may_stop and not self._parser.may_be_calling)
            self._parser.push_text(piece)
            self.stopped = matched or self._parser.done
            if self.stopped:
                return

    def _end_run(self, may_stop: bool) -> None:
        """Neither a character nor a stop string goes on past a marker."""
        self._push_text(self._detokenizer.flush(), may_stop)
        self._parser.push_text(self._matcher.flush())
