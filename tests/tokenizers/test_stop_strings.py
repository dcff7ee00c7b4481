from hypothesis import given, settings
from hypothesis import strategies as st

from twinpod_tokenizers.detokenizer import Detokenizer
from twinpod_tokenizers.stop_strings import StopMatcher

RED_GREEN_BLUE = [2338, 11223, 10991]

seeded = settings(derandomize=True, max_examples=400, deadline=None, database=None)
stop_lists = st.lists(st.text("ab🦩", min_size=1, max_size=4), max_size=3)
chunk_lists = st.lists(st.text("ab🦩", max_size=4), max_size=8)


def cut_at_stop(text, stops, protected_length):
    """The definition: read one character at a time, and stop at the first chance."""
    for end in range(protected_length + 1, len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)], True
    return text, False


def test_a_stop_string_matches_across_tokens(tokenizer_of):
    detokenizer, matcher = Detokenizer(tokenizer_of("tekken").vocabulary), StopMatcher(["en bl"])
    sent = [matcher.push(detokenizer.push([token_id])) for token_id in RED_GREEN_BLUE]
    assert sent == [("red", False), (" gre", False), ("", True)]


def test_held_text_is_sent_when_the_stream_ends():
    matcher = StopMatcher(["en bl"])
    assert matcher.push("red green") == ("red gre", False)
    assert matcher.flush() == "en"
    assert matcher.flush() == ""


def test_the_match_that_ends_first_wins():
    assert StopMatcher(["abcd", "bc"]).push("abcd") == ("a", True)


def test_an_empty_stop_string_stops_nothing():
    assert StopMatcher([""]).push("tea") == ("tea", False)


@seeded
@given(stop_lists, chunk_lists, st.integers(0, 4))
def test_the_result_does_not_depend_on_how_the_text_is_split(stops, chunks, protected_count):
    matcher, sent, stopped = StopMatcher(stops), "", False
    for index, chunk in enumerate(chunks):
        text, stopped = matcher.push(chunk, may_stop=index >= protected_count)
        sent += text
        if stopped:
            break
    protected_length = len("".join(chunks[:protected_count]))
    expected = cut_at_stop("".join(chunks), stops, protected_length)
    assert (sent + matcher.flush(), stopped) == expected


@seeded
@given(stop_lists, chunk_lists)
def test_only_text_that_could_still_match_is_held(stops, chunks):
    matcher, seen, sent = StopMatcher(stops), "", ""
    beginnings = [stop[:length] for stop in stops for length in range(len(stop))]
    for chunk in chunks:
        seen += chunk
        sent += matcher.push(chunk, may_stop=False)[0]
        assert seen == sent + max(filter(seen.endswith, beginnings), key=len, default="")
