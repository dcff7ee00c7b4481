"""Keeps long work off the event loop that a worker's streams share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from twinpod_tokenizers.prompts import (
    ChatPrompt,
    FillInMiddlePrompt,
    Prompt,
    TextPrompt,
    TokensPrompt,
)

Result = TypeVar("Result")

# Work is measured in characters of plain text. This much takes about a millisecond.
_MOST_INLINE_WORK = 4096
# A character can take 200 bytes while it is tokenized, so jobs larger than this go one at a time.
_MOST_CONCURRENT_WORK = 2**18
# What a prompt or a message costs, however short.
_FIXED_WORK = 128
_IMAGE_WORK = 1024  # for its ids alone

_huge_jobs = ThreadPoolExecutor(max_workers=1, thread_name_prefix="huge-jobs")


async def run_sized(work: int, function: Callable[[], Result]) -> Result:
    """Small jobs run in place, since the hop to a thread would cost more than it spares others."""
    if work <= _MOST_INLINE_WORK:
        return function()
    threads = _huge_jobs if work > _MOST_CONCURRENT_WORK else None
    return await asyncio.get_running_loop().run_in_executor(threads, function)


def work_for(prompt: Prompt) -> int:
    return _text_work(prompt) + _IMAGE_WORK * len(prompt.images)


def _text_work(prompt: Prompt) -> int:
    match prompt:
        case TextPrompt(text=text):
            return _FIXED_WORK + len(text)
        case TokensPrompt(ids=ids):
            return _FIXED_WORK + len(ids) // 4
        case FillInMiddlePrompt(prefix=prefix, suffix=suffix):
            return _FIXED_WORK + len(prefix) + len(suffix)
        case ChatPrompt(messages=messages, tools=tools):
            return _FIXED_WORK * (len(messages) + 8 * len(tools)) + sum(map(len, prompt.texts()))
