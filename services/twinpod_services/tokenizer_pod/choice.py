"""One choice of a Generate call: the engine's tokens become text, up to any stop string."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from twinpod_engine.report import Ending, Outcome
from twinpod_engine.submission import Generation, Submission
from twinpod_services.errors import CallError
from twinpod_services.tokenizer_pod.calls import GenerateCall
from twinpod_services.tokenizer_pod.link import Link
from twinpod_tokenizers.detokenizer import Detokenizer
from twinpod_tokenizers.prompts import ChatPrompt
from twinpod_tokenizers.stop_strings import StopMatcher
from twinpod_tokenizers.vocabulary import Vocabulary


class Choice:
    """Follows the engine whether or not the client is reading, so a stop string stops it at once.

    `submission` and `token_ids` are all that another engine would need to carry on.
    """

    def __init__(
        self,
        call: GenerateCall,
        submission: Submission,
        vocabulary: Vocabulary,
        on_news: Callable[["Choice"], None],
    ) -> None:
        assert isinstance(submission.task, Generation)
        self.submission = submission
        self.index = submission.task.choice
        self.token_ids: list[int] = []
        self.ending: Ending | CallError | None = None

        self._task = submission.task
        self._on_news = on_news
        self._streams = not call.whole_choices
        opens_text = isinstance(call.prompt, ChatPrompt) and not call.prompt.continue_final_message
        self._detokenizer = Detokenizer(
            vocabulary,
            skip_special_tokens=call.skip_special_tokens,
            prompt=() if opens_text else submission.prompt,
        )
        self._matcher = StopMatcher(call.stop)
        self._unsent_text: list[str] = []
        self._sent_token_count = 0
        self._first_token_at = 0.0
        self._matched_at: float | None = None

    def start(self, link: Link) -> None:
        self._link = link
        link.submit(self.submission, self)

    def cancel(self) -> None:
        self._link.cancel(self.submission.id)

    def take_unsent(self) -> tuple[str, list[int]]:
        text, token_ids = "".join(self._unsent_text), self.token_ids[self._sent_token_count :]
        self._unsent_text.clear()
        self._sent_token_count = len(self.token_ids)
        return text, token_ids

    def take_tokens(self, token_ids: Sequence[int]) -> None:
        if self._matched_at is not None:
            return  # The engine made these before the cancel reached it.
        if not self.token_ids:
            self._first_token_at = time.monotonic()
        for token_id in token_ids:
            self.token_ids.append(token_id)
            if token_id in self._task.stop_ids:
                break  # Like a stop string, it is left out of the text.
            if self._take_text(self._detokenizer.push((token_id,))):
                self.cancel()
                break
        if self._streams:
            self._on_news(self)

    def end(self, ending: Ending | CallError) -> None:
        """A stop string too waits for the engine's ending, which has the cached count and times."""
        if isinstance(ending, Ending):
            if self._matched_at is None and not self._take_text(self._detokenizer.flush()):
                self._unsent_text.append(self._matcher.flush())
            if self._matched_at is not None:
                # The engine's clock ran on until the cancel reached it.
                decode = min(ending.decode_seconds, self._matched_at - self._first_token_at)
                ending = replace(ending, outcome=Outcome.STOP, decode_seconds=decode)
        self.ending = ending
        self._on_news(self)

    def _take_text(self, text: str) -> bool:
        """Return whether the text completes a stop string."""
        text, matched = self._matcher.push(text, len(self.token_ids) >= self._task.min_tokens)
        self._unsent_text.append(text)
        if matched:
            self._matched_at = time.monotonic()
        return matched
