"""Answers a Generate call: one submission for each choice, and their parts as they come."""

import random
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace

from twinpod_engine.report import Capabilities, Ending
from twinpod_engine.submission import Generation, Submission
from twinpod_engine.validation import validate
from twinpod_services.errors import CallError
from twinpod_services.tokenizer_pod.calls import GenerateCall, Part, Summary
from twinpod_services.tokenizer_pod.choice import Choice
from twinpod_services.tokenizer_pod.limits import check_generate_call
from twinpod_services.tokenizer_pod.link import new_submission_id
from twinpod_services.tokenizer_pod.offloading import run_sized, work_for
from twinpod_services.tokenizer_pod.pacer import Mailbox, Pacer
from twinpod_services.tokenizer_pod.served_model import ServedModel
from twinpod_services.tokenizer_pod.tokenization import blaming, encode_for_context


async def generate(
    model: ServedModel, call: GenerateCall, pacer: Pacer
) -> AsyncGenerator[Part, None]:
    """Closing the generator cancels the work. A part holds all that came since the one before."""
    check_generate_call(call)
    capabilities = model.capabilities()
    with blaming("prompt"):
        submissions = await run_sized(
            work_for(call.prompt), lambda: _submissions(model, call, capabilities)
        )

    news: Mailbox[Choice] = Mailbox(pacer)
    vocabulary = model.tokenizer.vocabulary
    choices = [Choice(call, submission, vocabulary, news.post) for submission in submissions]
    link = model.choose_link()  # One for all the choices, which then share the prompt's pages.
    for choice in choices:
        choice.start(link)

    endings: list[Ending] = []
    try:
        while len(endings) < len(choices):
            choice = await news.take()
            outcome = summary = None
            if isinstance(choice.ending, CallError):
                raise choice.ending
            if choice.ending is not None:
                outcome = choice.ending.outcome
                endings.append(choice.ending)
                if len(endings) == len(choices):
                    summary = _summarize(choices, endings)
            yield Part(choice.index, *choice.take_unsent(), outcome, summary)
    finally:
        for choice in choices:
            choice.cancel()


def _submissions(
    model: ServedModel, call: GenerateCall, capabilities: Capabilities
) -> list[Submission]:
    prompt = encode_for_context(model.tokenizer, call.prompt, capabilities.context_length)
    room = capabilities.context_length - len(prompt)
    stop_ids = set(call.stop_token_ids)
    if not call.ignore_eos:
        stop_ids.update(id for id in model.eos_ids if id < capabilities.vocabulary_size)
    task = Generation(
        max_tokens=room if call.max_tokens is None else call.max_tokens,
        min_tokens=call.min_tokens,
        stop_ids=frozenset(stop_ids),
        sampling=replace(
            model.default_sampling, **{"seed": random.getrandbits(63), **call.sampling}
        ),
    )
    submissions = [
        Submission(
            id=new_submission_id(),
            prompt=prompt,
            task=replace(task, choice=index),
            cache_salt=call.cache_salt,
        )
        for index in range(call.n)
    ]
    validate(submissions[0], capabilities)  # The others differ only in their choice.
    return submissions


def _summarize(choices: Sequence[Choice], endings: Sequence[Ending]) -> Summary:
    return Summary.of(
        endings,
        prompt=len(choices[0].submission.prompt),
        # The other choices find the prompt in the cache because one of them put it there.
        cached=min(ending.cached_token_count for ending in endings),
        completion=sum(len(choice.token_ids) for choice in choices),
    )
