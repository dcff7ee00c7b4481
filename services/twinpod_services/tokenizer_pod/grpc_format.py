"""The public API's messages as calls, and answers as its messages."""

from collections.abc import Sequence
from typing import Any

from google.protobuf.any_pb2 import Any as PackedMessage
from google.rpc import error_details_pb2, status_pb2  # type: ignore[import-untyped]

from twinpod.transport import MAX_MESSAGE_BYTES
from twinpod.v1 import embed_pb2, generate_pb2, model_pb2, prompt_pb2, tokenize_pb2, usage_pb2
from twinpod_engine.validation import MAX_LOGIT_BIAS_ENTRIES
from twinpod_services.errors import CallError, invalid
from twinpod_services.link_format import FINISH_REASONS, read_sampling, write_timing
from twinpod_services.tokenizer_pod import limits
from twinpod_services.tokenizer_pod.calls import EmbedCall, Embeddings, GenerateCall, Part, Summary
from twinpod_services.tokenizer_pod.served_model import Ability, ServedModel
from twinpod_tokenizers.prompts import (
    ChatPrompt,
    FillInMiddlePrompt,
    Message,
    Prompt,
    Role,
    TextPart,
    TextPrompt,
    TokensPrompt,
)
from twinpod_tokenizers.tokenizer import TextRange

_ROLES = {prompt_pb2.Role.Value(f"ROLE_{role.name}"): role for role in Role}
_ABILITIES = {ability: model_pb2.Ability.Value(f"ABILITY_{ability.name}") for ability in Ability}
# A status travels in trailers, and clients drop those past 8 KiB. A reason can quote its request.
_MOST_REASON_BYTES = 1000


def read_generate_call(request: generate_pb2.GenerateRequest) -> GenerateCall:
    return GenerateCall(
        prompt=read_prompt(request.prompt, "prompt"),
        min_tokens=request.min_tokens,
        stop=request.stop,
        stop_token_ids=request.stop_token_ids,
        ignore_eos=request.ignore_eos,
        sampling=read_sampling(request.sampling),
        cache_salt=request.cache_salt,
        whole_choices=request.whole_choices,
        **_present(request, "max_tokens", "n", "skip_special_tokens"),
    )


def read_embed_call(request: embed_pb2.EmbedRequest) -> EmbedCall:
    limits.check_input_count(len(request.inputs))  # A message has room for millions.
    return EmbedCall(
        inputs=[read_prompt(prompt, f"inputs[{i}]") for i, prompt in enumerate(request.inputs)],
        truncate=request.truncate,
        cache_salt=request.cache_salt,
        **_present(request, "dimensions", "normalize"),
    )


def read_prompt(prompt: prompt_pb2.Prompt, field: str) -> Prompt:
    kind = prompt.WhichOneof("kind")
    text_settings = _present(prompt, "add_special_tokens", "parse_special_tokens")
    if text_settings and kind not in ("text", None):
        raise invalid(f"{field}.{min(text_settings)}", "applies only to a text prompt")
    match kind:
        case "text":
            return TextPrompt(prompt.text, **text_settings)
        case "tokens":
            return TokensPrompt(prompt.tokens.ids)
        case "chat":
            return _read_chat(prompt.chat, f"{field}.chat")
        case "fill_in_middle":
            return FillInMiddlePrompt(prompt.fill_in_middle.prefix, prompt.fill_in_middle.suffix)
    raise invalid(field, "needs one of text, tokens, chat and fill_in_middle")


def _read_chat(chat: prompt_pb2.Chat, field: str) -> ChatPrompt:
    messages, part_count = [], 0
    for index, message in enumerate(chat.messages):
        part_count += len(message.content) or 1
        limits.check_part_count(field, part_count)  # Before millions of them are built.
        messages.append(_read_message(message, f"{field}.messages[{index}]"))
    return ChatPrompt(messages, chat.continue_final_message)


def _read_message(message: prompt_pb2.Message, field: str) -> Message:
    if message.role not in _ROLES:
        names = ", ".join(map(prompt_pb2.Role.Name, _ROLES))
        raise invalid(f"{field}.role", f"must be one of {names}")
    for index, part in enumerate(message.content):
        if not part.HasField("text"):
            raise invalid(f"{field}.content[{index}]", "needs text")
    return Message(_ROLES[message.role], [TextPart(part.text) for part in message.content])


def _present(message: Any, *names: str) -> dict[str, Any]:
    """Those of these optional fields that are set, so that the rest take the call's defaults."""
    return {name: getattr(message, name) for name in names if message.HasField(name)}


def write_part(part: Part) -> generate_pb2.GenerateResponse:
    response = generate_pb2.GenerateResponse(
        index=part.index, text=part.text, token_ids=part.token_ids
    )
    if part.outcome is not None:
        response.finish_reason = FINISH_REASONS[part.outcome]
    if part.summary is not None:
        _add_summary(response, part.summary)
    return response


def write_embeddings(embeddings: Embeddings) -> embed_pb2.EmbedResponse:
    response = embed_pb2.EmbedResponse()
    for vector in embeddings.vectors:
        response.embeddings.add(values=vector)
    _add_summary(response, embeddings.summary)
    return response


def _add_summary(
    response: generate_pb2.GenerateResponse | embed_pb2.EmbedResponse, summary: Summary
) -> None:
    response.request_id = summary.request_id
    response.usage.CopyFrom(
        usage_pb2.Usage(
            prompt_token_count=summary.prompt_token_count,
            cached_token_count=summary.cached_token_count,
            completion_token_count=summary.completion_token_count,
        )
    )
    response.timing.CopyFrom(
        write_timing(summary.queue_seconds, summary.prefill_seconds, summary.decode_seconds)
    )


def write_tokens(
    token_ids: Sequence[int], offsets: Sequence[TextRange]
) -> tokenize_pb2.TokenizeResponse:
    response = tokenize_pb2.TokenizeResponse(token_ids=token_ids)
    for start, end in offsets:
        response.offsets.add(start=start, end=end)
    limits.check_reply_size("prompt", response.ByteSize())
    return response


def write_text(text: str) -> tokenize_pb2.DetokenizeResponse:
    response = tokenize_pb2.DetokenizeResponse(text=text)
    limits.check_reply_size("token_ids", response.ByteSize())
    return response


def write_model(model: ServedModel) -> model_pb2.Model:
    vocabulary = model.tokenizer.vocabulary
    capabilities = model.capabilities() if model.links else None
    return model_pb2.Model(
        name=model.name,
        abilities=[_ABILITIES[ability] for ability in model.abilities],
        embedding_size=capabilities.embedding_size if capabilities else 0,
        limits=model_pb2.Limits(
            context_length=capabilities.context_length if capabilities else 0,
            max_message_bytes=MAX_MESSAGE_BYTES,
            max_prompt_size=limits.MAX_PROMPT_SIZE,
            max_chat_parts=limits.MAX_CHAT_PARTS,
            max_choices=limits.MAX_CHOICES,
            max_embed_inputs=limits.MAX_EMBED_INPUTS,
            max_stop_strings=limits.MAX_STOP_STRINGS,
            max_stop_string_length=limits.MAX_STOP_STRING_LENGTH,
            max_stop_token_ids=limits.MAX_STOP_TOKEN_IDS,
            max_logit_bias_entries=MAX_LOGIT_BIAS_ENTRIES,
        ),
        tokenizer=model_pb2.TokenizerInfo(
            kind=model.tokenizer.kind,
            vocabulary_size=vocabulary.size,
            bos_token_id=vocabulary.bos_id,
            eos_token_ids=sorted(model.eos_ids),
            pad_token_id=vocabulary.pad_id,
            unk_token_id=vocabulary.unk_id,
            special_tokens=vocabulary.special_tokens,
        ),
    )


def write_status(error: CallError) -> status_pb2.Status:
    status = status_pb2.Status(code=error.code, message=_clip(str(error)))
    if error.field:
        violation = error_details_pb2.BadRequest.FieldViolation(
            field=error.field, description=_clip(error.reason)
        )
        detail = PackedMessage()
        detail.Pack(error_details_pb2.BadRequest(field_violations=[violation]))
        status.details.append(detail)
    return status


def _clip(reason: str) -> str:
    return reason.encode(errors="replace")[:_MOST_REASON_BYTES].decode(errors="ignore")
