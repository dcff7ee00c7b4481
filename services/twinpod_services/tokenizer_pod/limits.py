"""The stated limits of a call. Those of one submission are in `twinpod_engine.validation`."""

from twinpod.transport import MAX_MESSAGE_BYTES
from twinpod_services.errors import invalid
from twinpod_services.tokenizer_pod.calls import GenerateCall

MAX_CHOICES = 128
MAX_EMBED_INPUTS = 2048
MAX_STOP_STRINGS = 32
MAX_STOP_STRING_LENGTH = 1024
# Half of what an engine takes, which leaves room for the model's own end-of-sequence ids.
MAX_STOP_TOKEN_IDS = 128


def check_generate_call(call: GenerateCall) -> None:
    if not 1 <= call.n <= MAX_CHOICES:
        raise invalid("n", f"is {call.n}; it must be from 1 to {MAX_CHOICES}")
    _check_count("stop_token_ids", len(call.stop_token_ids), "ids", 0, MAX_STOP_TOKEN_IDS)
    _check_count("stop", len(call.stop), "strings", 0, MAX_STOP_STRINGS)
    for index, stop in enumerate(call.stop):
        _check_count(f"stop[{index}]", len(stop), "characters", 1, MAX_STOP_STRING_LENGTH)


def check_input_count(count: int) -> None:
    _check_count("inputs", count, "prompts", 1, MAX_EMBED_INPUTS)


def check_reply_size(field: str, size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise invalid(
            field, f"would give a reply of {size} bytes; the limit is {MAX_MESSAGE_BYTES}"
        )


def _check_count(field: str, count: int, unit: str, least: int, most: int) -> None:
    if not least <= count <= most:
        raise invalid(field, f"has {count} {unit}; it must have from {least} to {most}")
