import random

import pytest

from tests.tokenizers.samples import HUGGINGFACE, MISTRAL, ONE_OF_EACH, TEXTS, chat
from twinpod_tokenizers.detokenizer import Detokenizer, detokenize
from twinpod_tokenizers.prompts import TextPrompt

FLAMINGO = [1240, 1159, 1166, 1169]


def stream(vocabulary, ids, **options):
    detokenizer = Detokenizer(vocabulary, **options)
    return [*(detokenizer.push([token_id]) for token_id in ids), detokenizer.flush()]


@pytest.mark.parametrize(
    ("ids", "texts"),
    [
        (FLAMINGO, ["", "", "", "🦩", ""]),
        (FLAMINGO[:2], ["", "", "\ufffd"]),
        ([66122], ["\ufffd", ""]),
        ([1240, 37133], ["", "\ufffdHi", ""]),
        ([37133, 2, 131072, 10**9, -1], ["Hi", "", "", "", "", ""]),
    ],
    ids=["whole", "cut-short", "real-replacement-character", "broken", "no-text"],
)
def test_text_is_sent_as_soon_as_it_is_known(tokenizer_of, ids, texts):
    assert stream(tokenizer_of("tekken").vocabulary, ids) == texts


@pytest.mark.parametrize("name", MISTRAL)
def test_a_whole_decode_equals_mistral_common(tokenizer_of, mistral_common_of, name):
    reference = mistral_common_of(name).instruct_tokenizer.tokenizer
    for text in TEXTS:
        ids = reference.encode(text, bos=True, eos=True)
        assert detokenize(tokenizer_of(name).vocabulary, ids) == reference.decode(ids) == text


@pytest.mark.parametrize("name", HUGGINGFACE)
@pytest.mark.parametrize("skip", [True, False])
def test_a_whole_decode_equals_transformers(tokenizer_of, transformers_of, name, skip):
    reference = transformers_of(name)
    for text in [*TEXTS, "a</s> b<|im_end|>"]:
        ids = reference.encode(text)
        expected = reference.decode(ids, skip, clean_up_tokenization_spaces=False)
        assert detokenize(tokenizer_of(name).vocabulary, ids, skip) == expected


def test_any_byte_level_ids_decode_as_the_references_do(
    tokenizer_of, mistral_common_of, transformers_of
):
    generator = random.Random(1)
    references = [
        ("tekken", 1000, mistral_common_of("tekken").decode),
        ("smollm", 17, transformers_of("smollm").decode),
    ]
    for name, first_byte, decode in references:
        vocabulary = tokenizer_of(name).vocabulary
        everything = list(range(first_byte, vocabulary.size))
        assert detokenize(vocabulary, everything) == decode(everything)
        for _ in range(500):
            ids = generator.choices(range(first_byte, first_byte + 300), k=8)
            assert "".join(stream(vocabulary, ids)) == decode(ids)


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize("skip", [True, False])
def test_the_text_does_not_depend_on_how_ids_are_grouped(tokenizer_of, name, skip):
    vocabulary = tokenizer_of(name).vocabulary
    generator = random.Random(2)
    for _ in range(300):
        ids = [generator.randrange(generator.choice([1300, vocabulary.size])) for _ in range(12)]
        cuts = sorted(generator.choices(range(13), k=4))
        detokenizer = Detokenizer(vocabulary, skip_special_tokens=skip)
        texts = [detokenizer.push(ids[a:b]) for a, b in zip([0, *cuts], [*cuts, 12], strict=True)]
        assert "".join(texts) + detokenizer.flush() == detokenize(vocabulary, ids, skip)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_continued_text_keeps_its_space(tokenizer_of, name):
    tokenizer = tokenizer_of(name)
    *prompt, world = tokenizer.encode(TextPrompt("Hello world", add_special_tokens=False))
    assert stream(tokenizer.vocabulary, [world], prompt=prompt) == [" world", ""]


def test_a_sentencepiece_reply_does_not_open_with_a_space(tokenizer_of):
    tokenizer = tokenizer_of("sentencepiece-v3")
    reply = tokenizer.encode(TextPrompt("Hello world", add_special_tokens=False))
    prompt = tokenizer.encode(chat(("user", "Hi")))
    assert stream(tokenizer.vocabulary, reply, prompt=prompt) == ["Hello", " world", ""]


def test_special_tokens_can_be_kept(tokenizer_of):
    vocabulary = tokenizer_of("tekken").vocabulary
    assert detokenize(vocabulary, [1, 3, 37133, 4], False) == "<s>[INST]Hi[/INST]"
