"""The forms that a prompt takes before it is ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum


class Role(StrEnum):
    SYSTEM = "system"
    DEVELOPER = "developer"
    USER = "user"
    ASSISTANT = "assistant"


@dataclass(frozen=True, slots=True)
class TextPart:
    text: str


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: Sequence[TextPart] = ()


@dataclass(frozen=True, slots=True)
class TextPrompt:
    text: str
    add_special_tokens: bool = True
    parse_special_tokens: bool = True


@dataclass(frozen=True, slots=True)
class TokensPrompt:
    ids: Sequence[int]


@dataclass(frozen=True, slots=True)
class ChatPrompt:
    messages: Sequence[Message]
    continue_final_message: bool = False


@dataclass(frozen=True, slots=True)
class FillInMiddlePrompt:
    prefix: str
    suffix: str


Prompt = TextPrompt | TokensPrompt | ChatPrompt | FillInMiddlePrompt
