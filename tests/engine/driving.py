"""Makes submissions, and drives an engine until it has answered them."""

import random
from dataclasses import dataclass, field
from itertools import count

from twinpod_engine.report import Ending
from twinpod_engine.submission import Embedding, Generation, Sampling, Submission

GREEDY = Sampling(temperature=0)
_ids = count(1)


def random_tokens(length, seed=0):
    """Ids that every tiny model has. Another length or seed gives an unrelated text."""
    return random.Random(f"{length},{seed}").choices(range(3, 320), k=length)


def generation(prompt, max_tokens, sampling=GREEDY, salt="", **settings):
    task = Generation(max_tokens=max_tokens, sampling=sampling, **settings)
    return Submission(id=next(_ids), prompt=prompt, task=task, cache_salt=salt)


def embedding(prompt, salt="", **settings):
    return Submission(id=next(_ids), prompt=prompt, task=Embedding(**settings), cache_salt=salt)


@dataclass
class Reply:
    submission: Submission
    tokens: list[int] = field(default_factory=list)
    ending: Ending | None = None


def record(report, replies):
    """Add a report to the replies, which are by id."""
    for id, tokens in report.tokens:
        assert replies[id].ending is None, "tokens came after the ending"
        replies[id].tokens += tokens
    for ending in report.endings:
        assert replies[ending.id].ending is None, "a request ended twice"
        replies[ending.id].ending = ending


def serve(engine, *submissions):
    """Give a reply for each submission."""
    replies = {submission.id: Reply(submission) for submission in submissions}
    for submission in submissions:
        engine.submit(submission)
    while engine.busy:
        record(engine.step(), replies)
    assert engine.load.used_page_count == 0
    return list(replies.values())
