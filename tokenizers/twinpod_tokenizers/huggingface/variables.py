"""A chat as the variables that transformers gives a template."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from twinpod_tokenizers.errors import InvalidPromptError
from twinpod_tokenizers.json_text import parse_json
from twinpod_tokenizers.prompts import (
    ChatPrompt,
    Message,
    ReasoningPart,
    Role,
    TextPart,
    Tool,
    ToolCall,
)

_PART_SEPARATOR = "\n\n"
_OURS = {"messages", "tools", "add_generation_prompt"}

Rewrite = Callable[[str], str]


@dataclass(frozen=True, slots=True, kw_only=True)
class ContentForm:
    """How a template wants a message's content."""

    takes_strings: bool = True  # or else even a text alone is a list of parts
    placeholder: str | None = None  # what stands for an image in a string, if it takes no list


def template_variables(chat: ChatPrompt, rewrite: Rewrite, form: ContentForm) -> dict[str, Any]:
    """Every string that the caller wrote goes through `rewrite`, however deep in JSON it lies."""
    arguments = json.loads(chat.template_arguments or "{}")
    if taken := _OURS & arguments.keys():
        raise InvalidPromptError("chat.template_arguments", f"cannot set {min(taken)}")
    if chat.reasoning_effort:
        arguments["reasoning_effort"] = chat.reasoning_effort
    names = chat.names_by_call()
    return {
        "documents": None,
        **{name: _rewritten(value, rewrite) for name, value in arguments.items()},
        "messages": [_message(message, names, rewrite, form) for message in chat.messages],
        "tools": [_tool(tool, rewrite) for tool in chat.tools] or None,
        "add_generation_prompt": not chat.continue_final_message,
    }


def _message(
    message: Message, names: Mapping[str, str], rewrite: Rewrite, form: ContentForm
) -> dict[str, Any]:
    """Templates test whether a key is there, so one with nothing to say is left out."""
    thoughts = (part.text for part in message.content if isinstance(part, ReasoningPart))
    answers = message.tool_call_id if message.role == Role.TOOL else ""
    extras = {
        "name": rewrite(message.name or (answers and names.get(answers, ""))),
        "reasoning_content": rewrite(_PART_SEPARATOR.join(thoughts)),
        "tool_calls": [_call(call, rewrite) for call in message.tool_calls],
        "tool_call_id": rewrite(answers),
    }
    present = {key: value for key, value in extras.items() if value}
    return {"role": message.role.value, "content": _content(message, rewrite, form), **present}


def _content(message: Message, rewrite: Rewrite, form: ContentForm) -> str | list[dict[str, str]]:
    parts: list[dict[str, str]] = []
    shown = (part for part in message.content if not isinstance(part, ReasoningPart))
    for is_text, run in groupby(shown, key=lambda part: isinstance(part, TextPart)):
        if is_text:
            text = _PART_SEPARATOR.join(part.text for part in run if isinstance(part, TextPart))
            parts.append({"type": "text", "text": rewrite(text)})
        else:
            parts += ({"type": "image"} for _ in run)
    if form.takes_strings and (form.placeholder or not message.images):
        return "".join(part.get("text", f"{form.placeholder}\n") for part in parts)
    return parts or [{"type": "text", "text": ""}]


def _call(call: ToolCall, rewrite: Rewrite) -> dict[str, Any]:
    """A template writes arguments as JSON itself, so as a string they would be escaped twice."""
    try:
        arguments = parse_json("", call.arguments or "{}")
    except InvalidPromptError:  # A model wrote them, and may have been cut short.
        arguments = call.arguments
    function = {"name": rewrite(call.name), "arguments": _rewritten(arguments, rewrite)}
    return {"id": rewrite(call.id), "type": "function", "function": function}


def _tool(tool: Tool, rewrite: Rewrite) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.schema()}
    rewritten = {key: _rewritten(value, rewrite) for key, value in function.items()}
    return {"type": "function", "function": rewritten}


def _rewritten(value: Any, rewrite: Rewrite) -> Any:
    match value:
        case str():
            return rewrite(value)
        case list():
            return [_rewritten(item, rewrite) for item in value]
        case dict():
            return {rewrite(key): _rewritten(item, rewrite) for key, item in value.items()}
    return value
