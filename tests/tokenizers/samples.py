"""The names of the tokenizers under test, and texts and chats to give them."""

import random

from twinpod_tokenizers.prompts import ChatPrompt, Message, Role, TextPart

SENTENCEPIECE_FILES = {
    "sentencepiece-v1": "tokenizer.model.v1",
    "sentencepiece-v2": "mistral_instruct_tokenizer_240216.model.v2",
    "sentencepiece-v3": "mistral_instruct_tokenizer_240323.model.v3",
    "sentencepiece-v7": "mistral_instruct_tokenizer_241114.model.v7",
    "sentencepiece-v7m1": "mistral_instruct_tokenizer_241114.model.v7m1",
}
MISTRAL = ["tekken", "tekken-v7", "tekken-v11", "tekken-v13", "tekken-v15", *SENTENCEPIECE_FILES]
HUGGINGFACE_CHAT = ["smollm", "llama", "llama-legacy", "llama-normalizer"]
HUGGINGFACE = [*HUGGINGFACE_CHAT, "minilm", "e5"]
ONE_OF_EACH = ["tekken", "sentencepiece-v3", "smollm", "llama", "minilm"]

# Like Llama 2's, it trims content, folds the system message in and insists on taking turns.
LLAMA_TEMPLATE = """\
{% set has_system = messages[0].role == 'system' %}
{% for message in (messages[1:] if has_system else messages) %}
  {% if message.role != loop.cycle('user', 'assistant') %}
    {{- raise_exception('roles must alternate') -}}
  {% elif message.role == 'assistant' %}
    {{- ' ' + message.content | trim + ' ' + eos_token -}}
  {% else %}
    {{- bos_token + '[INST] ' -}}
    {% if has_system and loop.first %}
      {{- '<<SYS>>\\n' + messages[0].content + '\\n<</SYS>>\\n\\n' -}}
    {% endif %}
    {{- message.content.strip() + ' [/INST]' -}}
  {% endif %}
{% endfor %}"""

FRAGMENTS = [
    *("Hello", "world", "tea", "unbelievably", "don't", "crème", "e\u0301", "naïve", "ÉCOLE"),
    *(" ", " ", " ", "  ", "    ", "\n", "\n\n", "\t", "\r\n", "\u00a0"),
    *(".", ",", "?", "1", "2024", "3.14", "<", ">", "[", "]", "|", "<b>", "{{ x }}"),
    *("🦩", "👩‍👩‍👧", "日本語", "Привет", "مرحبا", "\ufffd", "𝔘"),  # noqa: RUF001
]


def random_texts(count, most_fragments=12, fragments=FRAGMENTS):
    generator = random.Random(7)
    return [
        "".join(generator.choices(fragments, k=generator.randint(1, most_fragments)))
        for _ in range(count)
    ]


TEXTS = ["", " ", "Hi", " Hi", "Steps:\n\n1. boil  2 eggs", *random_texts(150)]

CONVERSATIONS = [
    [("user", "Hi")],
    [("user", "")],
    [("system", "Be brief."), ("user", " What is 2 + 2? ")],
    [("user", "Hi"), ("assistant", "Hello! "), ("user", "Tea?\n")],
    *(
        [("system", a), ("user", b), ("assistant", c), ("user", d)]
        for a, b, c, d in zip(*[iter(random_texts(120))] * 4, strict=True)
    ),
]


def chat(*turns, continue_final_message=False):
    """Each turn is a role and then the texts of its parts."""
    messages = [Message(Role(role), [TextPart(text) for text in texts]) for role, *texts in turns]
    return ChatPrompt(messages, continue_final_message)


def as_dicts(turns):
    return [{"role": role, "content": content} for role, content in turns]
