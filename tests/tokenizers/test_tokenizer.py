"""What every kind of tokenizer promises: offsets, truncation, bounds and threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.tokenizers.samples import ONE_OF_EACH, TEXTS, chat, random_texts
from twinpod_tokenizers.errors import InvalidPromptError
from twinpod_tokenizers.prompts import FillInMiddlePrompt, TextPrompt, TokensPrompt

GENERATIVE = ["tekken", "sentencepiece-v3", "smollm", "llama"]


@pytest.mark.parametrize(
    ("name", "text", "ranges"),
    [
        ("tekken", "a🦩[INST] tea", [(0, 0), (0, 1), *[(1, 2)] * 4, (2, 8), (8, 12)]),
        ("sentencepiece-v3", "a🦩[INST] tea", [(0, 0), (0, 1), *[(1, 2)] * 4, (2, 8), (8, 12)]),
        ("sentencepiece-v3", "<s>tea▁tea", [(0, 3), (3, 6), (6, 10)]),
        ("minilm", "Crème  tea", [(0, 0), (0, 2), (2, 5), (7, 10), (10, 10)]),
    ],
)
def test_offsets_count_code_points(tokenizer_of, name, text, ranges):
    assert tokenizer_of(name).encode_with_offsets(TextPrompt(text))[1] == ranges


@pytest.mark.parametrize("name", ["smollm", "llama", "minilm"])
@pytest.mark.parametrize("parse", [True, False])
def test_offsets_equal_transformers(tokenizer_of, transformers_of, name, parse):
    for text in [*TEXTS, "a</s> <|im_end|>[SEP]"]:
        expected = transformers_of(name)(
            text,
            add_special_tokens=False,
            split_special_tokens=not parse,
            return_offsets_mapping=True,
        )
        located = tokenizer_of(name).encode_with_offsets(TextPrompt(text, False, parse))
        assert located == (expected.input_ids, expected.offset_mapping)


def test_tekken_offsets_start_where_tiktoken_says(tokenizer_of, mistral_common_of):
    tiktoken = mistral_common_of("tekken").instruct_tokenizer.tokenizer._model
    for text in TEXTS:
        _, ranges = tokenizer_of("tekken").encode_with_offsets(TextPrompt(text, False))
        assert [start for start, _ in ranges] == tiktoken.decode_with_offsets(
            tiktoken.encode(text)
        )[1]


@pytest.mark.parametrize("name", GENERATIVE)
def test_offsets_cover_the_text_in_order(tokenizer_of, name):
    for text in TEXTS:
        ids, ranges = tokenizer_of(name).encode_with_offsets(TextPrompt(text))
        assert ids == tokenizer_of(name).encode(TextPrompt(text))
        assert len(ranges) == len(ids)
        assert [start for start, _ in ranges] == sorted(start for start, _ in ranges)
        assert {index for span in ranges for index in range(*span)} == set(range(len(text)))


def test_truncation_keeps_the_tokens_around_a_text(tokenizer_of):
    ten_tokens = TextPrompt("a b c d e f g h")
    assert tokenizer_of("minilm").encode_truncated(ten_tokens, 6) == [101, *range(1037, 1041), 102]
    assert tokenizer_of("minilm").encode_truncated(ten_tokens, 2) == [101, 102]


def test_truncation_cuts_the_end_of_other_prompts(tokenizer_of):
    assert tokenizer_of("tekken").encode_truncated(chat(("user", "Hi")), 3) == [1, 3, 37133]
    assert tokenizer_of("tekken").encode_truncated(TokensPrompt((5, 6, 7)), 2) == [5, 6]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_truncation_gives_the_first_ids_of_the_whole(tokenizer_of, name):
    tokenizer = tokenizer_of(name)
    sparse = [
        "a" + " " * 300 + "b c d" * 20,
        "x" * 500,
        "日本語。[SEP]" * 50,
        ("-" * 64 + "a ") * 40,
    ]
    for text in random_texts(40, 300) + sparse:
        prompt = TextPrompt(text, add_special_tokens=False)
        whole = tokenizer.encode(prompt)
        for limit in (1, 2, 5, 17, 60, 10_000):
            assert tokenizer.encode_truncated(prompt, limit) == whole[:limit]


@pytest.mark.parametrize("unit", ["日本語", "!", "tea\n"])
def test_bert_truncates_a_text_without_spaces_from_its_head(tokenizer_of, monkeypatch, unit):
    tokenizer, lengths = tokenizer_of("minilm"), []
    encode_text = tokenizer._encode_text

    def measuring(text, parse_special_tokens):
        lengths.append(len(text))
        return encode_text(text, parse_special_tokens)

    monkeypatch.setattr(tokenizer, "_encode_text", measuring)
    assert len(tokenizer.encode_truncated(TextPrompt(unit * 100_000), 256)) == 256
    assert sum(lengths) < 10_000


def test_truncation_does_not_tokenize_the_far_end(tokenizer_of):
    untokenizable_end = TextPrompt("Hi" + " tea" * 100 + " " * 1_000_000)
    assert tokenizer_of("tekken").encode_truncated(untokenizable_end, 2) == [1, 37133]


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "llama-normalizer"])
def test_the_least_token_count_is_a_lower_bound(tokenizer_of, name):
    tokenizer = tokenizer_of(name)
    longest = max(tokenizer.vocabulary.text_bytes, key=len).decode()
    runs = [character * 3000 for character in (" ", "▁", "-", "\x04", "\n", "é", "🦩")]
    for text in ["", longest * 50, *runs]:
        prompts = [TextPrompt(text, add_special_tokens=False)]
        if tokenizer.takes_chat:
            prompts.append(chat(("user", text), ("assistant", f"a{text}"), ("user", "b")))
        if tokenizer.takes_fill_in_middle:
            prompts.append(FillInMiddlePrompt(text, text))
        for prompt in prompts:
            assert tokenizer.least_token_count(prompt) <= len(tokenizer.encode(prompt))


@pytest.mark.parametrize("name", GENERATIVE)
@pytest.mark.parametrize("word", ["tea ", "日本語。"])
def test_a_huge_prompt_is_known_not_to_fit(tokenizer_of, name, word):
    text = word * 1_000_000
    assert tokenizer_of(name).least_token_count(TextPrompt(text)) > 8192
    assert tokenizer_of(name).least_token_count(chat(("user", text))) > 8192


def test_special_tokens_are_found_throughout_a_long_text(tokenizer_of):
    for length in range(65_528, 65_538):
        text = ("a " * 40_000)[:length] + "[/INST]" + "b " * 10 + "<SPECIAL_999>"
        ids = tokenizer_of("tekken").encode(TextPrompt(text))
        assert [token_id for token_id in ids if token_id < 1000] == [1, 4, 999]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_lone_surrogate_is_refused(tokenizer_of, name):
    with pytest.raises(InvalidPromptError, match="text: character 1 is a lone surrogate"):
        tokenizer_of(name).encode(TextPrompt("a\udc00"))


@pytest.mark.parametrize("name", GENERATIVE)
def test_threads_share_a_tokenizer(tokenizer_of, name):
    prompts = [
        prompt
        for text in random_texts(100, 6, ["a", " ", "</s>", "<|im_end|>"])
        for prompt in (TextPrompt(text), TextPrompt(text, True, False), chat(("user", text)))
    ]
    encode = tokenizer_of(name).encode
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(encode, prompts)) == list(map(encode, prompts))


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize("parse", [True, False])
@pytest.mark.parametrize("method", ["encode", "encode_with_offsets"])
def test_other_threads_run_while_a_long_text_is_encoded(tokenizer_of, name, parse, method):
    encode = getattr(tokenizer_of(name), method)
    prompt = TextPrompt("Tea for two. " * 5000, parse_special_tokens=parse)
    noticed = threading.Event()

    def encode_until_noticed():
        for _ in range(50):
            encode(prompt)
            if noticed.is_set():
                return True
        return False

    # With forced switches out of reach, this thread runs only if the other lets go of the lock.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        with ThreadPoolExecutor(1) as pool:
            outcome = pool.submit(encode_until_noticed)
            noticed.set()
            assert outcome.result()
    finally:
        sys.setswitchinterval(interval)
