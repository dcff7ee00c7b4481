"""Builds requests from plain Python values."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

from google.protobuf.message import Message as ProtobufMessage

from twinpod.v1.embed_pb2 import EmbedRequest
from twinpod.v1.generate_pb2 import GenerateRequest
from twinpod.v1.prompt_pb2 import Chat, ContentPart, Message, Prompt, Role, Tokens
from twinpod.v1.tokenize_pb2 import DetokenizeRequest, TokenizeRequest

# A message, or a mapping such as {"role": "user", "content": "Hi"}.
MessageLike = Message | Mapping[str, Any]
# A prompt, a text, token ids or a chat.
PromptLike = Prompt | str | Sequence[int] | Sequence[MessageLike]

Request = TypeVar("Request", bound=ProtobufMessage)


def generate_request(
    given: PromptLike | GenerateRequest, fields: Mapping[str, Any]
) -> GenerateRequest:
    if isinstance(given, GenerateRequest):
        return _merged(given, fields)
    return GenerateRequest(prompt=_prompt(given), **fields)


def embed_request(
    given: str | Sequence[PromptLike] | EmbedRequest, fields: Mapping[str, Any]
) -> EmbedRequest:
    if isinstance(given, EmbedRequest):
        return _merged(given, fields)
    inputs = [given] if isinstance(given, str) else given
    return EmbedRequest(inputs=map(_prompt, inputs), **fields)


def tokenize_request(
    given: PromptLike | TokenizeRequest, fields: Mapping[str, Any]
) -> TokenizeRequest:
    if isinstance(given, TokenizeRequest):
        return _merged(given, fields)
    return TokenizeRequest(prompt=_prompt(given), **fields)


def detokenize_request(
    given: Sequence[int] | DetokenizeRequest, fields: Mapping[str, Any]
) -> DetokenizeRequest:
    if isinstance(given, DetokenizeRequest):
        return _merged(given, fields)
    return DetokenizeRequest(token_ids=given, **fields)


def _merged(request: Request, fields: Mapping[str, Any]) -> Request:
    merged = type(request)()
    merged.CopyFrom(request)
    merged.MergeFrom(type(request)(**fields))
    return merged


def _prompt(given: PromptLike) -> Prompt:
    if isinstance(given, Prompt):
        return given
    if isinstance(given, str):
        return Prompt(text=given)
    if len(given) > 0 and isinstance(given[0], Message | Mapping):
        return Prompt(chat=Chat(messages=map(_message, cast(Sequence[MessageLike], given))))
    return Prompt(tokens=Tokens(ids=cast(Sequence[int], given)))


def _message(given: MessageLike) -> Message:
    if isinstance(given, Message):
        return given
    fields = dict(given)
    if isinstance(role := fields.get("role"), str):
        fields["role"] = Role.Value("ROLE_" + role.upper().removeprefix("ROLE_"))
    if isinstance(content := fields.get("content"), str):
        fields["content"] = [ContentPart(text=content)]
    return Message(**fields)
