import pytest

from twinpod_engine.submission import Embedding, Generation, Sampling, Submission
from twinpod_services.link_format import read_submission, write_submission

SAMPLING = Sampling(
    temperature=0,
    top_k=5,
    top_p=0.9,
    min_p=0.1,
    seed=-(2**63),
    repetition_penalty=1.1,
    presence_penalty=-0.5,
    frequency_penalty=0.25,
    logit_bias={0: -100, 7: 1.5},
)


@pytest.mark.parametrize(
    "task",
    [
        Generation(
            max_tokens=9,
            min_tokens=3,
            stop_ids=frozenset({0, 2}),
            sampling=SAMPLING,
            choice=4,
            generated=[5, 6],
        ),
        Embedding(),
        Embedding(dimensions=0, normalize=False),
    ],
)
def test_a_submission_crosses_the_link_unchanged_and_zero_differs_from_unset(task):
    submission = Submission(id=1, prompt=[7, 8], task=task, cache_salt="salt")
    assert read_submission(write_submission(submission), id=1) == submission
