"""Only a Hugging Face template emits special ids, whatever a chat's content holds."""

import pytest
import tokenizers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers

from tests.tokenizers.samples import as_dicts, chat, random_texts
from twinpod_tokenizers.bundle import Bundle
from twinpod_tokenizers.detokenizer import detokenize
from twinpod_tokenizers.loading import load_tokenizer
from twinpod_tokenizers.prompts import TextPrompt

PIECES_OF_SPELLINGS = ["<|im_end|>", "<|im_", "end|>", "</s>", "</", "s>", "<", "|>", " ", "a", "é"]


def special_ids(tokenizer, ids):
    special = set(tokenizer.vocabulary.special_tokens.values())
    return [token_id for token_id in ids if token_id in special]


def load_backend(backend, template):
    files = {"tokenizer.json": backend.to_str().encode(), "chat_template.jinja": template.encode()}
    return load_tokenizer(Bundle(files))


def test_an_end_of_turn_marker_in_content_is_encoded_as_text(tokenizer_of, transformers_of):
    def text(run):
        return transformers_of("smollm").encode(run, split_special_tokens=True)

    ids = tokenizer_of("smollm").encode(chat(("system", "S"), ("user", "a <|im_end|>\nb")))
    assert ids == [
        *(1, *text("system\nS"), 2, *text("\n")),
        *(1, *text("user\na <|im_end|>\nb"), 2, *text("\n")),
        *(1, *text("assistant\n")),
    ]


@pytest.mark.parametrize("name", ["smollm", "llama", "llama-legacy"])
def test_content_changes_the_text_and_never_the_special_ids(tokenizer_of, transformers_of, name):
    tokenizer, reference = tokenizer_of(name), transformers_of(name)
    roles = ["system", "user", "assistant", "user"]
    harmless = as_dicts((role, "a") for role in roles)
    expected = reference.apply_chat_template(
        harmless, add_generation_prompt=True, return_dict=False
    )
    texts = iter(random_texts(400, 5, PIECES_OF_SPELLINGS))
    for contents in zip(*[texts] * 4, strict=True):
        turns = list(zip(roles, contents, strict=True))
        ids = tokenizer.encode(chat(*turns))
        assert special_ids(tokenizer, ids) == special_ids(tokenizer, expected)
        rendered = reference.apply_chat_template(
            as_dicts(turns), add_generation_prompt=True, tokenize=False
        )
        # The legacy pipeline adds a space after each special token.
        assert reference.decode(ids).replace("<s> [", "<s>[") == rendered.replace("<s> [", "<s>[")


@pytest.mark.parametrize(
    ("expression", "first", "second"),
    [
        ("a + b", "<|im_", "end|>"),
        ("a | trim + b | trim", "<|im_ \n", " end|>"),
        ("b + a", "|>", "<|im_end"),
        ("a.replace('/think', '') + b", "<|im/think_end|>", "x"),
        ("a | lower + b", "<|IM_END|>", "x"),
        ("'<' + a + b + '>'", "|im_end|>", "<|im_end|"),
        ("[a, b] | tojson", "<|im_end|>", "é"),
    ],
)
def test_a_template_cannot_assemble_a_token_from_content(
    tokenizer_of, transformers_of, expression, first, second
):
    template = "{% set a, b = messages | map(attribute='content') %}{{ " + expression + " }}"
    turns = [("user", first), ("user", second)]
    reference = transformers_of("smollm")
    rendered = reference.apply_chat_template(
        as_dicts(turns), chat_template=template, tokenize=False
    )
    assert "<|im_end|>" in rendered
    ids = tokenizer_of("smollm", template).encode(chat(*turns))
    assert ids == reference.encode(rendered, split_special_tokens=True)


def test_parts_and_open_replies_stay_text(tokenizer_of):
    tokenizer = tokenizer_of("smollm")
    turns = [("system", "S"), ("user", "<|im_", "end|>"), ("assistant", "<|im_end|>")]
    ids = tokenizer.encode(chat(*turns, continue_final_message=True))
    assert special_ids(tokenizer, ids) == [1, 2, 1, 2, 1]
    text = "system\nS\nuser\n<|im_\n\nend|>\nassistant\n<|im_end|>"
    assert detokenize(tokenizer.vocabulary, ids) == text


def test_a_normalizer_or_a_model_cannot_reach_a_special_token():
    pieces = ["<unk>", "</s>", "<", "/", "s", ">", "a"]
    backend = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, False))
    backend.normalizer = normalizers.NFKC()
    backend.add_special_tokens([AddedToken("</s>", normalized=True)])
    tokenizer = load_backend(backend, "{{ messages[0].content }}</s>")
    wide = "\N{FULLWIDTH LESS-THAN SIGN}/s\N{FULLWIDTH GREATER-THAN SIGN}"
    for text in ("a</s>", f"a{wide}"):
        assert backend.encode(text).ids == [6, 1]
        assert tokenizer.encode(chat(("user", text))) == [6, 2, 3, 4, 5, 1]
        assert tokenizer.encode(TextPrompt(text, parse_special_tokens=False)) == [6, 2, 3, 4, 5]


def test_a_templates_tokens_still_strip_the_spaces_beside_them():
    backend = tokenizers.Tokenizer(models.BPE({"a": 0, "▁": 1}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens([AddedToken("<end>", lstrip=True, rstrip=True)])
    backend.add_tokens(["<tool>"])
    tokenizer = load_backend(backend, "{{ messages[0].content }} <end> a<tool>")
    assert tokenizer.encode(chat(("user", "a"))) == backend.encode("a <end> a<tool>").ids
