"""Brings the chats that clients send into shapes that chat formats take."""

from dataclasses import replace
from itertools import groupby

from twinpod_tokenizers.errors import InvalidPromptError
from twinpod_tokenizers.prompts import ChatPrompt, Message, Role


def normalize_chat(chat: ChatPrompt) -> ChatPrompt:
    """Removes the differences that mean nothing: the developer role, and empty parts."""
    messages = [
        replace(
            message,
            role=Role.SYSTEM if message.role == Role.DEVELOPER else message.role,
            content=[part for part in message.content if part.text],
        )
        for message in chat.messages
    ]
    if chat.continue_final_message and messages:
        if messages[-1].role != Role.ASSISTANT:
            raise InvalidPromptError(
                "chat.continue_final_message", "the last message must be an assistant's"
            )
        if not messages[-1].content:
            # To carry on from nothing is to begin a reply.
            chat = replace(chat, continue_final_message=False)
            messages.pop()
    if not messages:
        raise InvalidPromptError("chat.messages", "a chat needs at least one message to answer")
    return replace(chat, messages=messages)


def simplify_chat(chat: ChatPrompt) -> ChatPrompt | None:
    """The chat with one system message, first, and no empty reply. None if it is so already."""
    system = [message for message in chat.messages if message.role == Role.SYSTEM]
    turns = [
        message
        for message in chat.messages
        if message.role != Role.SYSTEM and (message.content or message.role != Role.ASSISTANT)
    ]
    messages = system + turns
    if not messages or (len(system) <= 1 and messages == chat.messages):
        return None
    merged = [
        Message(role, [part for message in neighbours for part in message.content])
        for role, neighbours in groupby(messages, key=lambda message: message.role)
    ]
    return replace(chat, messages=merged)
